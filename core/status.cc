#include "core/status.h"

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <system_error>

namespace paramd {

void CheckFailed(const char* condition, const char* file, int line) {
  static_cast<void>(std::fprintf(stderr, "paramd bug at %s:%d: %s\n", file, line, condition));
  std::abort();
}

absl::Status Annotate(const absl::Status& status, const std::string& context) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(context, ": ", status.message())};
}

absl::Status ErrnoError(const std::string& action) {
  const int number = errno;
  return {absl::ErrnoToStatusCode(number),
          absl::StrCat(action, ": ", std::generic_category().message(number))};
}

}  // namespace paramd
