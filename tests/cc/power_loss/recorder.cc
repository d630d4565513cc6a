#include "tests/cc/power_loss/recorder.h"

#include <cerrno>
#include <utility>

#include "core/status.h"

namespace paramd::test {
namespace {

Recorder* current = nullptr;

int Refuse() {
  errno = EIO;
  return -1;
}

}  // namespace

Recorder::Recorder(DiskHistory& history, DiskFaults faults)
    : history_(history), faults_(std::move(faults)) {
  PARAMD_CHECK(std::exchange(current, this) == nullptr);
}

Recorder::~Recorder() { current = nullptr; }

ssize_t Recorder::OnChange(absl::FunctionRef<ssize_t()> change) {
  if (current == nullptr) return change();
  if (current->killed_) return Refuse();
  current->history_.Look();  // Finds a file that was just created.
  const ssize_t result = change();
  if (result >= 0) current->history_.Look();
  return result;
}

int Recorder::OnSync(int fd) {
  if (current == nullptr) return 0;
  const DiskFaults& faults = current->faults_;
  current->killed_ |= current->syncs_++ == faults.kill_at_sync;
  if (current->killed_) return Refuse();
  current->history_.Look();
  const auto path = std::filesystem::read_symlink(absl::StrCat("/proc/self/fd/", fd));
  if (!faults.ignores_sync || !faults.ignores_sync(path)) current->history_.Sync(fd);
  return 0;
}

}  // namespace paramd::test
