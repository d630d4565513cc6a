#pragma once

// For bugs, never for bad input: ends the process in every build type.
#define PARAMD_CHECK(condition) \
  ((condition) ? static_cast<void>(0) : ::paramd::CheckFailed(#condition, __FILE__, __LINE__))

namespace paramd {

[[noreturn]] void CheckFailed(const char* condition, const char* file, int line);

}  // namespace paramd
