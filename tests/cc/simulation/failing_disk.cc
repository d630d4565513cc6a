// A program's own definitions come before any library's, so these also catch std::filesystem.
#include "tests/cc/simulation/failing_disk.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

namespace paramd::simulation {
namespace {

thread_local const FailingDisk::Rule* active_rule = nullptr;

bool CallFails(DiskCall call) {
  const int error = active_rule == nullptr ? 0 : (*active_rule)(call);
  if (error != 0) errno = error;
  return error != 0;
}

template <typename... Arguments>
int CallUnlessItFails(DiskCall call, long number, Arguments... arguments) {
  return CallFails(call) ? -1 : static_cast<int>(syscall(number, arguments...));
}

}  // namespace

FailingDisk::FailingDisk(Rule error_for) : error_for_(std::move(error_for)) {
  if (error_for_) active_rule = &error_for_;
}

FailingDisk::~FailingDisk() { active_rule = nullptr; }

FailingDisk::Rule FailingDisk::Full() {
  return [](DiskCall call) { return call == DiskCall::kGrow ? ENOSPC : 0; };
}

FailingDisk::Rule FailingDisk::ReadOnly() {
  return [](DiskCall call) {
    return call == DiskCall::kGrow || call == DiskCall::kChange ? EROFS : 0;
  };
}

FailingDisk::Rule FailingDisk::OnceAfter(int calls) {
  return
      [calls](DiskCall call) mutable { return call != DiskCall::kRead && calls-- == 0 ? EIO : 0; };
}

// These have their own C++ names, so that they do not clash with the C library's declarations.
#pragma GCC visibility push(default)
ssize_t FailingPwrite(int fd, const void* bytes, size_t count, off_t offset) asm("pwrite");
ssize_t FailingPread(int fd, void* bytes, size_t count, off_t offset) asm("pread");
int FailingMkdir(const char* path, mode_t mode) asm("mkdir");
int FailingRename(const char* from, const char* to) asm("rename");
int FailingRemove(const char* path) asm("remove");
int FailingUnlinkat(int directory, const char* path, int flags) asm("unlinkat");
int FailingFsync(int fd) asm("fsync");
int FailingClose(int fd) asm("close");
#pragma GCC visibility pop

ssize_t FailingPwrite(int fd, const void* bytes, size_t count, off_t offset) {
  return CallUnlessItFails(DiskCall::kGrow, SYS_pwrite64, fd, bytes, count, offset);
}

ssize_t FailingPread(int fd, void* bytes, size_t count, off_t offset) {
  return CallUnlessItFails(DiskCall::kRead, SYS_pread64, fd, bytes, count, offset);
}

int FailingMkdir(const char* path, mode_t mode) {
  return CallUnlessItFails(DiskCall::kGrow, SYS_mkdirat, AT_FDCWD, path, mode);
}

int FailingRename(const char* from, const char* to) {
  return CallUnlessItFails(DiskCall::kChange, SYS_renameat2, AT_FDCWD, from, AT_FDCWD, to, 0);
}

int FailingUnlinkat(int directory, const char* path, int flags) {
  return CallUnlessItFails(DiskCall::kChange, SYS_unlinkat, directory, path, flags);
}

int FailingRemove(const char* path) {
  const int result = FailingUnlinkat(AT_FDCWD, path, 0);
  return result != 0 && errno == EISDIR ? FailingUnlinkat(AT_FDCWD, path, AT_REMOVEDIR) : result;
}

int FailingFsync(int /*fd*/) { return CallFails(DiskCall::kFlush) ? -1 : 0; }

// As on Linux, the descriptor is gone even if the call fails.
int FailingClose(int fd) {
  const bool wrote = active_rule != nullptr && (fcntl(fd, F_GETFL) & O_ACCMODE) == O_WRONLY;
  const int result = static_cast<int>(syscall(SYS_close, fd));
  return wrote && CallFails(DiskCall::kFlush) ? -1 : result;
}

}  // namespace paramd::simulation
