// Shows the Recorder each call that changes or syncs a file. A program's own definitions come
// before any library's, so these also catch std::filesystem, which the linker's --wrap would miss.
//
// A call that is missing here cannot make a test pass: its change is seen at the next call, and
// its sync counts for nothing.
#include <dlfcn.h>
#include <sys/types.h>

#include "tests/cc/power_loss/recorder.h"

namespace {

using paramd::test::Recorder;

template <typename Result, typename... Arguments>
Result Change(const char* name, Arguments... arguments) {
  const auto real = reinterpret_cast<Result (*)(Arguments...)>(dlsym(RTLD_NEXT, name));
  return static_cast<Result>(Recorder::OnChange([&] { return real(arguments...); }));
}

}  // namespace

// These have their own C++ names, so that they do not clash with the C library's declarations.
#pragma GCC visibility push(default)
ssize_t Pwrite(int fd, const void* bytes, size_t count, off_t offset) asm("pwrite");
int Fallocate(int fd, int mode, off_t offset, off_t length) asm("fallocate");
int Mkdir(const char* path, mode_t mode) asm("mkdir");
int Rename(const char* from, const char* to) asm("rename");
int Remove(const char* path) asm("remove");
int Unlinkat(int directory, const char* path, int flags) asm("unlinkat");
int Fsync(int fd) asm("fsync");
#pragma GCC visibility pop

ssize_t Pwrite(int fd, const void* bytes, size_t count, off_t offset) {
  return Change<ssize_t>("pwrite", fd, bytes, count, offset);
}

int Fallocate(int fd, int mode, off_t offset, off_t length) {
  return Change<int>("fallocate", fd, mode, offset, length);
}

int Mkdir(const char* path, mode_t mode) { return Change<int>("mkdir", path, mode); }

int Rename(const char* from, const char* to) { return Change<int>("rename", from, to); }

int Remove(const char* path) { return Change<int>("remove", path); }

int Unlinkat(int directory, const char* path, int flags) {
  return Change<int>("unlinkat", directory, path, flags);
}

int Fsync(int fd) { return Recorder::OnSync(fd); }
