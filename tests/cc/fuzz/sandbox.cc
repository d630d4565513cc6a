#include "tests/cc/fuzz/sandbox.h"

#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/status.h"
#include "core/text.h"
#include "tests/cc/fuzz/fuzzer.h"

namespace paramd::fuzz {
namespace {

namespace fs = std::filesystem;

// Set only on the thread that runs the input, since libFuzzer has another thread.
thread_local const Sandbox* current = nullptr;

// This follows docs/snapshots.md, and deliberately does not use the code that makes the paths.
bool HasPlaceInLayout(absl::string_view path) {
  // A file that is opened again by its descriptor was checked the first time.
  if (absl::ConsumePrefix(&path, "/proc/self/fd/"))
    return std::ranges::all_of(path, absl::ascii_isdigit);
  if (!absl::ConsumePrefix(&path, current->root().native())) return false;
  if (path.empty()) return true;
  if (!absl::ConsumePrefix(&path, "/")) return false;
  const std::vector<std::string> names = absl::StrSplit(path, '/');
  const auto is_odd = [](const std::string& name) {
    return name.empty() || name == "." || name == "..";
  };
  if (std::ranges::any_of(names, is_odd)) return false;
  const bool is_temporary = names.back().starts_with(".tmp-");
  if (names[0] != "jobs") return names.size() == 1 && (names[0] == "id" || is_temporary);
  if (names.size() <= 2) return true;
  if (names[2] == "files" || names[2] == "snapshots") return names.size() <= 4;
  return names.size() == 3 && (names[2] == "HEAD" || is_temporary);
}

const char* Checked(const char* path) {
  if (current != nullptr && !HasPlaceInLayout(path)) {
    MustSucceed(InvalidArgument(Quoted(path), " is outside the snapshot directory's layout"));
  }
  return path;
}

}  // namespace

Sandbox::Sandbox() : root_(fs::temp_directory_path() / ("paramd-" + RandomHex())) {
  PARAMD_CHECK(fs::create_directory(root_));
  PARAMD_CHECK(std::exchange(current, this) == nullptr);
}

Sandbox::~Sandbox() {
  current = nullptr;
  fs::remove_all(root_);
}

void Sandbox::Write(const std::string& relative, const std::string& content) const {
  fs::create_directories((root_ / relative).parent_path());
  std::ofstream(root_ / relative, std::ios::binary) << content;
}

// The linker's --wrap sends the project's calls of `name` to __wrap_name, and __real_name to the C
// library.
int RealOpen(const char* path, int flags, ...) asm("__real_open");
int RealLstat(const char* path, struct stat* facts) asm("__real_lstat");
int RealMkdir(const char* path, mode_t mode) asm("__real_mkdir");
int RealRename(const char* from, const char* to) asm("__real_rename");
int Open(const char* path, int flags, mode_t mode) asm("__wrap_open");
int Lstat(const char* path, struct stat* facts) asm("__wrap_lstat");
int Mkdir(const char* path, mode_t mode) asm("__wrap_mkdir");
int Rename(const char* from, const char* to) asm("__wrap_rename");

int Open(const char* path, int flags, mode_t mode) { return RealOpen(Checked(path), flags, mode); }
int Lstat(const char* path, struct stat* facts) { return RealLstat(Checked(path), facts); }
int Mkdir(const char* path, mode_t mode) { return RealMkdir(Checked(path), mode); }
int Rename(const char* from, const char* to) { return RealRename(Checked(from), Checked(to)); }

}  // namespace paramd::fuzz
