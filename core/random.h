#pragma once

#include <cstdint>
#include <random>

namespace paramd {

// An id that no other process will draw. It is never 0.
inline std::uint64_t RandomId() {
  std::random_device entropy;
  return std::uniform_int_distribution<std::uint64_t>(1)(entropy);
}

}  // namespace paramd
