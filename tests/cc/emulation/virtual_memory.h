#pragma once

#include <string_view>

namespace paramd::emulation {

// Returns the driver's function for virtual memory that has this name, or null.
void* FindMemoryFunction(std::string_view name);

}  // namespace paramd::emulation
