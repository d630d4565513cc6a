#include "core/check.h"

#include <cstdio>
#include <cstdlib>

namespace paramd {

void CheckFailed(const char* condition, const char* file, int line) {
  static_cast<void>(std::fprintf(stderr, "paramd bug at %s:%d: %s\n", file, line, condition));
  std::abort();
}

}  // namespace paramd
