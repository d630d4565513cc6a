#include "server/data_dir.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>

#include "absl/strings/numbers.h"
#include "core/file.h"
#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::server {

absl::StatusOr<DataDir> DataDir::Open(const std::filesystem::path& path) {
  RETURN_IF_ERROR(CreateDirectories(path));
  DataDir dir;
  dir.path_ = path;
  dir.lock_ = UniqueFd(open((path / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!dir.lock_.valid()) return ErrnoError("cannot write to the data directory " + Quoted(path));
  if (flock(dir.lock_.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) return ErrnoError("cannot lock the data directory " + Quoted(path));
    return FailedPrecondition("another paramd is using the data directory ", Quoted(path));
  }
  const absl::StatusOr<std::string> epoch = ReadFile(path / "epoch", kKiB);
  if (absl::IsNotFound(epoch.status())) return dir;
  RETURN_IF_ERROR(epoch.status());
  if (!absl::SimpleAtoi(*epoch, &dir.epoch_)) {
    return DataLoss(Quoted(path / "epoch"), " does not hold a number");
  }
  return dir;
}

absl::Status DataDir::PersistEpoch(std::uint64_t epoch) {
  RETURN_IF_ERROR(WriteFileAtomically(path_ / "epoch", absl::StrCat(epoch, "\n")));
  epoch_ = epoch;
  return absl::OkStatus();
}

}  // namespace paramd::server
