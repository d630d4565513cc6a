// v1::Frame, with a payload that is borrowed on the way out and left in gRPC's slices on the way
// in. On the wire it is the plain message.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "core/limits.h"
#include "core/view.h"
#include "grpcpp/support/byte_buffer.h"
#include "paramd/v1/shard.pb.h"

namespace paramd::transport {

inline constexpr const char* kExchangeMethod = "/paramd.v1.Shard/Exchange";
inline constexpr std::size_t kMaxPayloadBytes = 2 * kMiB;
inline constexpr std::size_t kMaxHeaderBytes = 64 * kKiB;
inline constexpr int kMaxRanges = 1024;

// A sequence of bytes in slices, which may end anywhere, even inside an element.
class Payload {
 public:
  Payload() = default;
  explicit Payload(std::vector<grpc::Slice> slices);

  // Appends host memory without copying it. Its owner is dropped once it has been sent.
  void Borrow(const Buffer& memory);

  // Moves the first bytes to `to`. The payload must be at least that large.
  void Take(std::span<std::byte> to);

  // Splits off the first `bytes`. The payload must be at least that large.
  Payload Split(std::size_t bytes);

  std::size_t size() const { return size_; }
  std::span<const grpc::Slice> slices() const { return std::span(slices_).subspan(first_); }

 private:
  // Removes and returns the first slice, or the first `longest` bytes of it.
  grpc::Slice Pop(std::size_t longest);

  std::vector<grpc::Slice> slices_;
  std::size_t first_ = 0;
  std::size_t size_ = 0;
};

struct Frame {
  v1::FrameHeader header;
  Payload payload;
};

grpc::ByteBuffer Encode(const Frame& frame);
absl::StatusOr<Frame> Decode(const grpc::ByteBuffer& buffer);

}  // namespace paramd::transport
