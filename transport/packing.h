// Copies between a payload's parts and one range of memory that holds them side by side. Pack and
// Unpack copy on `stream`, and wait for it.
#pragma once

#include <cstddef>
#include <span>

#include "core/device.h"

namespace paramd::transport {

std::size_t TotalBytes(std::span<const Buffer> parts);

absl::Status Pack(Stream& stream, std::span<const Buffer> parts, View packed);
absl::Status Unpack(Stream& stream, View packed, std::span<const Buffer> parts);

}  // namespace paramd::transport
