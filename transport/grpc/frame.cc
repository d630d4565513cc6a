#include "transport/grpc/frame.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <string>

#include "core/status.h"

namespace paramd::transport {
namespace {

// The protobuf tags of the length-delimited fields 1 and 2.
constexpr std::uint64_t kHeaderTag = 0x0a;
constexpr std::uint64_t kPayloadTag = 0x12;

void AppendVarint(std::uint64_t value, std::string& out) {
  for (; value >= 0x80; value >>= 7) out += static_cast<char>(value | 0x80);
  out += static_cast<char>(value);
}

std::optional<std::uint64_t> TakeVarint(Payload& bytes) {
  std::uint64_t value = 0;
  for (int shift = 0; shift < 64 && bytes.size() > 0; shift += 7) {
    std::byte byte{};
    bytes.Take({&byte, 1});
    value |= (std::to_integer<std::uint64_t>(byte) & 0x7f) << shift;
    if (byte < std::byte{0x80}) return value;
  }
  return std::nullopt;
}

}  // namespace

Payload::Payload(std::vector<grpc::Slice> slices) : slices_(std::move(slices)) {
  for (const grpc::Slice& slice : slices_) size_ += slice.size();
}

void Payload::Borrow(const Buffer& memory) {
  const std::span<std::byte> bytes = memory.view.HostBytes();
  slices_.emplace_back(
      bytes.data(), bytes.size(), [](void* owner) { delete static_cast<Owner*>(owner); },
      new Owner(memory.owner));
  size_ += bytes.size();
}

grpc::Slice Payload::Pop(std::size_t longest) {
  grpc::Slice& first = slices_[first_];
  size_ -= std::min(longest, first.size());
  if (first.size() <= longest) return std::move(slices_[first_++]);
  return std::exchange(first, first.sub(longest, first.size())).sub(0, longest);
}

void Payload::Take(std::span<std::byte> to) {
  PARAMD_CHECK(to.size() <= size_);
  while (!to.empty()) {
    const grpc::Slice slice = Pop(to.size());
    std::memcpy(to.data(), slice.begin(), slice.size());
    to = to.subspan(slice.size());
  }
}

Payload Payload::Split(std::size_t bytes) {
  PARAMD_CHECK(bytes <= size_);
  std::vector<grpc::Slice> front;
  while (bytes > 0) bytes -= front.emplace_back(Pop(bytes)).size();
  return Payload(std::move(front));
}

grpc::ByteBuffer Encode(const Frame& frame) {
  std::string prefix;
  AppendVarint(kHeaderTag, prefix);
  AppendVarint(frame.header.ByteSizeLong(), prefix);
  frame.header.AppendToString(&prefix);
  AppendVarint(kPayloadTag, prefix);
  AppendVarint(frame.payload.size(), prefix);
  std::vector<grpc::Slice> slices = {grpc::Slice(prefix)};
  slices.insert(slices.end(), frame.payload.slices().begin(), frame.payload.slices().end());
  return {slices.data(), slices.size()};
}

absl::StatusOr<Frame> Decode(const grpc::ByteBuffer& buffer) {
  const auto malformed = [] { return InvalidArgument("the frame is not a valid paramd.v1.Frame"); };
  std::vector<grpc::Slice> slices;
  if (!buffer.Dump(&slices).ok()) return malformed();
  Payload rest(std::move(slices));
  Frame frame;
  while (rest.size() > 0) {
    const std::optional<std::uint64_t> tag = TakeVarint(rest);
    const std::optional<std::uint64_t> length = TakeVarint(rest);
    if (!length || *length > rest.size()) return malformed();
    if (tag == kPayloadTag) {
      frame.payload = rest.Split(*length);
    } else if (tag == kHeaderTag && *length <= kMaxHeaderBytes) {
      std::string header(*length, '\0');
      rest.Take(std::as_writable_bytes(std::span(header)));
      if (!frame.header.ParseFromString(header)) return malformed();
    } else {
      return malformed();
    }
  }
  return frame;
}

}  // namespace paramd::transport
