// The owner keeps one empty file in the directory, named "owner-<machine>-<random>". It changes the
// file's time as a sign of life, and holds a lock on it. A successor renames the file to a name of
// its own, so only one of several successors can win. None of this needs free space, or clocks that
// agree.
#include "server/snapshot/ownership.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

#include "absl/strings/ascii.h"
#include "core/file.h"
#include "core/limits.h"
#include "core/machine.h"
#include "core/mutex.h"
#include "core/periodic.h"
#include "core/s3/address.h"
#include "core/status.h"
#include "core/storage.h"
#include "core/text.h"
#include "server/snapshot/s3_ownership.h"

namespace paramd::snapshot {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kIdDigits = 16;
constexpr std::size_t kMaxIdFileBytes = 64 * kKiB;

constexpr const char* kOwnerPrefix = "owner-";
constexpr const char* kNoOwner = "owner-none";
constexpr int kSignsOfLifePerSilence = 10;
constexpr int kLooksPerSilence = 100;

// Returns the prefix of the owner files that were made under this kernel, whose locks can be
// trusted.
std::string LocalOwnerPrefix() {
  const std::string boot_id = BootId();  // If it cannot be read, no owner counts as local.
  return absl::StrCat(kOwnerPrefix, boot_id.empty() ? RandomHex() : boot_id, "-");
}

// Lists the directory, since a network file system may answer a look-up by name from its cache.
absl::StatusOr<std::vector<std::string>> ListOwnerFiles(const fs::path& root) {
  ASSIGN_OR_RETURN(std::vector<std::string> names, StorageOf(root).ListDirectory(root));
  std::erase_if(names, [](const std::string& name) { return !name.starts_with(kOwnerPrefix); });
  return names;
}

UniqueFd OpenOwnerFile(const fs::path& path, int flags = 0) {
  return UniqueFd(open(path.c_str(), O_RDWR | O_CLOEXEC | flags, 0600));
}

bool TryLock(const UniqueFd& file) { return flock(file.get(), LOCK_EX | LOCK_NB) == 0; }

absl::StatusOr<std::int64_t> LastSignOfLife(const fs::path& path) {
  ASSIGN_OR_RETURN(const File file, File::Open(path));  // Opening refreshes cached times.
  return file.ModifiedUnixNs();
}

// Renames an earlier owner's file to `ours`, unless that owner is running. Returns the open file.
absl::StatusOr<UniqueFd> TakeOwnerFile(const fs::path& theirs, const fs::path& ours,
                                       std::chrono::milliseconds longest_silence) {
  const fs::path root = ParentOf(theirs);
  UniqueFd file = OpenOwnerFile(theirs);
  if (!file.valid()) {
    return errno == ENOENT ? OwnedByAnother(root) : ErrnoError("cannot open " + Printable(theirs));
  }
  const std::string name = theirs.filename();
  const bool is_local = name.starts_with(LocalOwnerPrefix());
  const auto has_ended = [&] { return (TryLock(file) && is_local) || name == kNoOwner; };
  ASSIGN_OR_RETURN(const std::int64_t first, LastSignOfLife(theirs));
  for (int look = 0; look < kLooksPerSilence && !has_ended(); ++look) {
    std::this_thread::sleep_for(longest_silence / kLooksPerSilence);
    const absl::StatusOr<std::int64_t> latest = LastSignOfLife(theirs);
    if (absl::IsNotFound(latest.status())) {  // Its owner has stopped, or has a successor.
      return TakeOwnerFile(root / kNoOwner, ours, longest_silence);
    }
    RETURN_IF_ERROR(latest.status());
    if (*latest != first) return OwnedByAnother(root);
  }
  const absl::Status renamed = Rename(theirs, ours);
  if (absl::IsNotFound(renamed)) return OwnedByAnother(root);
  RETURN_IF_ERROR(renamed);
  return file;
}

absl::StatusOr<UniqueFd> CreateOwnerFile(const fs::path& path) {
  UniqueFd file = OpenOwnerFile(path, O_CREAT | O_EXCL);
  if (!file.valid()) return ErrnoError("cannot create " + Printable(path));
  TryLock(file);
  return file;
}

// If two clusters create their files at the same time, at least one sees the other's here.
absl::Status WithdrawUnlessAlone(const fs::path& root, const std::string& owner_file) {
  const absl::StatusOr<std::vector<std::string>> owners = ListOwnerFiles(root);
  if (owners.ok() && *owners == std::vector{owner_file}) return absl::OkStatus();
  Remove(root / owner_file).IgnoreError();
  return owners.ok() ? OwnedByAnother(root) : owners.status();
}

class OwnershipByFile final : public Ownership {
 public:
  OwnershipByFile(fs::path root, std::string id, std::string owner_file, UniqueFd file,
                  std::chrono::milliseconds interval)
      : root_(std::move(root)),
        id_(std::move(id)),
        owner_file_(std::move(owner_file)),
        file_(std::move(file)),
        thread_(RunPeriodically(interval, [this] { ShowLife(); })) {}

  ~OwnershipByFile() override {
    thread_ = {};
    // If this fails, the next owner only has to wait longer.
    Rename(root_ / owner_file_, root_ / kNoOwner).IgnoreError();
  }

  const std::string& owner_file() const override { return owner_file_; }
  bool displaced() const override { return displaced_; }

  absl::Status Check() override {
    if (!displaced_) {
      ASSIGN_OR_RETURN(const std::vector<std::string> owners, ListOwnerFiles(root_));
      if (std::ranges::count(owners, owner_file_) > 0) return absl::OkStatus();
      if (ReadDirectoryId(root_).value_or("") != id_) {
        return FailedPrecondition("the snapshot directory ", Quoted(root_),
                                  " is gone; mount it again, or make a new one there whose file '",
                                  kIdFile, "' holds ", id_);
      }
      if (owners.empty()) return ReplaceOwnerFile();
      // A listing can miss a file that ReplaceOwnerFile is creating.
      if (Exists(root_ / owner_file_).value_or(true)) return OwnedByAnother(root_);
      displaced_ = true;
    }
    return TakenOver(root_);
  }

 private:
  // Errors are left for the check that precedes each change to report.
  void ShowLife() {
    if (displaced_) return;
    if (utimensat(AT_FDCWD, (root_ / owner_file_).c_str(), nullptr, 0) != 0) Check().IgnoreError();
    const MutexLock lock(mutex_);
    // The lock may have become free, since a displaced owner keeps it until it exits.
    TryLock(file_);
  }

  // Creates the owner file again, after someone has removed it or made the directory anew.
  absl::Status ReplaceOwnerFile() {
    const MutexLock lock(mutex_);
    if (Exists(root_ / owner_file_).value_or(false)) return absl::OkStatus();
    ASSIGN_OR_RETURN(file_, CreateOwnerFile(root_ / owner_file_));
    return WithdrawUnlessAlone(root_, owner_file_);
  }

  const fs::path root_;
  const std::string id_;
  const std::string owner_file_;
  std::atomic<bool> displaced_ = false;

  Mutex mutex_;
  UniqueFd file_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace

absl::Status OwnedByAnother(const fs::path& root) {
  return FailedPrecondition("another running cluster owns the snapshot directory ", Quoted(root),
                            "; stop it, or give this one a --snapshot-dir of its own");
}

absl::Status TakenOver(const fs::path& root) {
  return FailedPrecondition("another cluster has taken over the snapshot directory ", Quoted(root),
                            "; export any weights that you need from this one");
}

absl::StatusOr<std::unique_ptr<Ownership>> TakeOwnership(
    const fs::path& root, std::chrono::milliseconds longest_silence) {
  const std::string owner_file = LocalOwnerPrefix() + RandomHex();
  ASSIGN_OR_RETURN(std::vector<std::string> earlier, ListOwnerFiles(root));
  // A crash, or a backup that was copied back, can leave several owner files.
  UniqueFd file;
  for (const std::string& name : earlier) {
    absl::StatusOr<UniqueFd> taken = TakeOwnerFile(root / name, root / owner_file, longest_silence);
    if (!taken.ok()) {
      Remove(root / owner_file).IgnoreError();
      return taken.status();
    }
    file = *std::move(taken);
  }
  if (earlier.empty()) {
    ASSIGN_OR_RETURN(file, CreateOwnerFile(root / owner_file));
  }
  RETURN_IF_ERROR(WithdrawUnlessAlone(root, owner_file));
  ASSIGN_OR_RETURN(std::string id, ReadOrCreateDirectoryId(root));
  return std::make_unique<OwnershipByFile>(root, std::move(id), owner_file, std::move(file),
                                           longest_silence / kSignsOfLifePerSilence);
}

absl::Status CheckOwnerFile(const fs::path& root, const std::string& owner_file) {
  if (s3::IsInS3(root)) return CheckOwnerInS3(root, owner_file);
  ASSIGN_OR_RETURN(const std::vector<std::string> owners, ListOwnerFiles(root));
  if (std::ranges::count(owners, owner_file) > 0) return absl::OkStatus();
  return FailedPrecondition("the snapshot directory ", Quoted(root),
                            owners.empty() ? " is gone; is its volume mounted?"
                                           : " has been taken over by another cluster");
}

absl::StatusOr<std::string> ReadDirectoryId(const fs::path& root) {
  const fs::path path = root / kIdFile;
  ASSIGN_OR_RETURN(std::string id, StorageOf(root).ReadFile(path, kMaxIdFileBytes));
  absl::StripAsciiWhitespace(&id);
  if (id.size() != kIdDigits || id.find_first_not_of("0123456789abcdef") != std::string::npos) {
    return DataLoss(Printable(path), " is damaged: remove it, and shard 0 makes another");
  }
  return id;
}

absl::StatusOr<std::string> ReadOrCreateDirectoryId(const fs::path& root) {
  const Storage& storage = StorageOf(root);
  ASSIGN_OR_RETURN(const bool has_id, storage.Exists(root / kIdFile));
  if (!has_id) RETURN_IF_ERROR(storage.WriteFileAtomically(root / kIdFile, RandomHex() + "\n", {}));
  return ReadDirectoryId(root);
}

}  // namespace paramd::snapshot
