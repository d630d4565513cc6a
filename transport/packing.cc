#include "transport/packing.h"

namespace paramd::transport {
namespace {

// Calls `copy` with each part and its place in `packed`. The chunks of one tensor follow one
// another in memory, and are passed as one: a GPU's copies are fast only when they are large.
template <typename Copy>
void ForEachRun(std::span<const Buffer> parts, View packed, const Copy& copy) {
  std::size_t offset = 0;
  for (auto next = parts.begin(); next != parts.end();) {
    const Buffer& first = *next++;
    const auto* const start = first.view.KernelArgument<std::byte>();
    std::size_t bytes = first.view.size();
    for (; next != parts.end() && next->owner != nullptr && next->owner == first.owner &&
           next->view.KernelArgument<std::byte>() == start + bytes;
         ++next) {
      bytes += next->view.size();
    }
    copy(View(first.view.device(), start, bytes), packed.Slice(offset, bytes));
    offset += bytes;
  }
}

}  // namespace

std::size_t TotalBytes(std::span<const Buffer> parts) {
  std::size_t bytes = 0;
  for (const Buffer& part : parts) bytes += part.view.size();
  return bytes;
}

absl::Status Pack(Stream& stream, std::span<const Buffer> parts, View packed) {
  ForEachRun(parts, packed, [&](View part, View place) { stream.Copy(place, part); });
  return stream.Record().Wait();
}

absl::Status Unpack(Stream& stream, View packed, std::span<const Buffer> parts) {
  ForEachRun(parts, packed, [&](View part, View place) { stream.Copy(part, place); });
  return stream.Record().Wait();
}

}  // namespace paramd::transport
