#include "server/data_dir.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>

#include "absl/strings/numbers.h"
#include "core/file.h"
#include "core/limits.h"
#include "core/machine.h"
#include "core/status.h"
#include "core/text.h"
#include "server/log.h"

namespace paramd::server {

absl::StatusOr<DataDir> DataDir::Open(const std::filesystem::path& path) {
  RETURN_IF_ERROR(CreateDirectories(path, Visibility::kPrivate));
  DataDir dir;
  dir.path_ = path;
  dir.lock_ = UniqueFd(open((path / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (!dir.lock_.valid()) return ErrnoError("cannot write to the data directory " + Quoted(path));
  if (flock(dir.lock_.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) return ErrnoError("cannot lock the data directory " + Quoted(path));
    return FailedPrecondition("another paramd is using the data directory ", Quoted(path));
  }
  const absl::StatusOr<std::string> epoch = ReadFile(path / "epoch", kKiB);
  if (absl::IsNotFound(epoch.status())) return dir;
  if (!epoch.ok() || !absl::SimpleAtoi(*epoch, &dir.epoch_)) {
    dir.epoch_ = 0;
    Log({Severity::kWarning, Quoted(path / "epoch") + " holds no number, and is ignored"});
  }
  return dir;
}

std::string DataDir::lock_id() const {
  const std::string boot_id = BootId();
  struct stat lock = {};
  if (boot_id.empty() || fstat(lock_.get(), &lock) != 0) return RandomHex();
  return absl::StrCat(boot_id, "-", lock.st_dev, "-", lock.st_ino);
}

void DataDir::SetEpoch(std::uint64_t epoch) {
  epoch_ = epoch;
  const absl::Status written = WriteFileAtomically(path_ / "epoch", absl::StrCat(epoch, "\n"));
  if (!written.ok()) Log({Severity::kWarning, std::string(written.message())});
}

}  // namespace paramd::server
