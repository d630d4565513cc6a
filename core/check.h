#pragma once

// Ends the process if the condition is false, in every build type. Use it for bugs, never for bad
// input.
#define PARAMD_CHECK(condition) \
  ((condition) ? static_cast<void>(0) : ::paramd::CheckFailed(#condition, __FILE__, __LINE__))

namespace paramd {

[[noreturn]] void CheckFailed(const char* condition, const char* file, int line);

}  // namespace paramd
