#pragma once

#include <cstddef>
#include <span>

namespace paramd::kernels::cpu {

// Like memcpy, for a destination that is not in the processor's cache and will not be read soon.
// Where it can, it writes whole lines without first reading them, which memcpy does only for huge
// sizes.
void CopyPastCache(std::byte* to, std::span<const std::byte> from);

}  // namespace paramd::kernels::cpu
