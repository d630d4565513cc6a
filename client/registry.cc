#include "client/registry.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/file.h"
#include "core/machine.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::client {
namespace {

// An entry holds the network, the address, the credentials and the run, with this between them.
constexpr absl::string_view kFieldSeparator("\0", 1);
constexpr std::size_t kEntryFields = 4;
constexpr std::size_t kMaxEntryBytes = 16384;
// No file without this suffix is ever read or removed.
constexpr absl::string_view kEntrySuffix = ".cluster";

// The default ignores $TMPDIR and $XDG_RUNTIME_DIR, which differ between a batch job and a login.
std::filesystem::path RegistryFolder() {
  const char* const given = std::getenv("PARAMD_REGISTRY");
  if (given != nullptr && *given != '\0') return given;
  return absl::StrCat("/tmp/paramd-", geteuid());
}

absl::Status CheckPrivateFolder(const std::filesystem::path& folder) {
  struct stat facts = {};
  if (lstat(folder.c_str(), &facts) != 0) return ErrnoError("cannot open " + Quoted(folder));
  if (S_ISDIR(facts.st_mode) && facts.st_uid == geteuid() &&
      (facts.st_mode & (S_IRWXG | S_IRWXO)) == 0) {
    return absl::OkStatus();
  }
  return PermissionDenied(Quoted(folder), " is not a folder that only this user can enter; ",
                          "set PARAMD_REGISTRY to one that is");
}

// An address on loopback leads somewhere else in another namespace or on another host.
std::string NetworkId() {
  std::error_code unused;
  return BootId() + std::filesystem::read_symlink("/proc/self/ns/net", unused).string();
}

// These names sort by age.
std::string NewEntryStem() {
  const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
  return absl::StrFormat("%020d-%s", now.count(), RandomHex());
}

std::optional<Cluster> ReadEntry(const std::filesystem::path& path, const std::string& network) {
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  if (!file.valid()) return std::nullopt;
  if (flock(file.get(), LOCK_SH | LOCK_NB) == 0) {
    unlink(path.c_str());
    return std::nullopt;
  }
  if (errno != EWOULDBLOCK) return std::nullopt;
  const std::string text = ReadFile(path, kMaxEntryBytes).value_or("");
  const std::vector<std::string> fields = absl::StrSplit(text, kFieldSeparator);
  if (fields.size() < kEntryFields || fields[0] != network) return std::nullopt;
  return Cluster{.address = fields[1], .credentials = fields[2], .run = fields[3]};
}

}  // namespace

absl::StatusOr<Registration> Registration::Create(const Cluster& cluster) {
  std::error_code unused;
  const std::filesystem::path folder = std::filesystem::absolute(RegistryFolder(), unused);
  if (mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
    return ErrnoError("cannot create " + Quoted(folder));
  }
  RETURN_IF_ERROR(CheckPrivateFolder(folder));
  RegisteredClusters();  // This clears away what killed processes have left.

  std::string credentials = cluster.credentials.value_or("");
  if (!credentials.empty()) credentials = std::filesystem::absolute(credentials, unused);
  const std::string text =
      absl::StrJoin({NetworkId(), cluster.address, credentials, cluster.run}, kFieldSeparator);

  // The file gets its suffix only once it is locked and whole.
  const std::string draft = folder / NewEntryStem();
  UniqueFd file(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (!file.valid()) return ErrnoError("cannot create " + Quoted(draft));
  Registration registration(draft, std::move(file));
  if (flock(registration.lock_.get(), LOCK_EX) != 0 ||
      write(registration.lock_.get(), text.data(), text.size()) != std::ssize(text)) {
    return ErrnoError("cannot write " + Quoted(draft));
  }
  const std::string entry = absl::StrCat(draft, kEntrySuffix);
  RETURN_IF_ERROR(Rename(draft, entry));
  registration.path_ = entry;
  return registration;
}

Registration::Registration(std::filesystem::path path, UniqueFd lock)
    : path_(std::move(path)), lock_(std::move(lock)), creator_(getpid()) {}

Registration::~Registration() {
  if (lock_.valid() && creator_ == getpid()) unlink(path_.c_str());
}

std::vector<Cluster> RegisteredClusters() {
  const std::filesystem::path folder = RegistryFolder();
  if (!CheckPrivateFolder(folder).ok()) return {};
  const std::string network = NetworkId();
  std::vector<Cluster> clusters;
  for (const std::string& name : ListDirectory(folder).value_or(std::vector<std::string>())) {
    if (!absl::EndsWith(name, kEntrySuffix)) continue;
    std::optional<Cluster> cluster = ReadEntry(folder / name, network);
    // Several nodes of one run may share this machine.
    if (cluster && std::ranges::count(clusters, cluster->address, &Cluster::address) == 0) {
      clusters.push_back(*std::move(cluster));
    }
  }
  return clusters;
}

}  // namespace paramd::client
