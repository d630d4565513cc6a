#include "client/pace.h"

#include <algorithm>

#include "core/dtype.h"
#include "core/limits.h"
#include "core/spec.h"

namespace paramd::client {

std::size_t ModelBytes(const v1::JobSpec& spec) {
  std::size_t bytes = 0;
  for (const v1::TensorSpec& tensor : spec.tensors()) {
    bytes += ElementCount(tensor) * SizeOf(tensor.dtype());
  }
  return bytes;
}

Pace Pace::For(const v1::JobSpec& spec, DeviceId device, std::size_t shards, std::size_t trainers) {
  // The host keeps little memory in flight.
  if (device.is_host()) return {2 * kMiB, 16 * kMiB, 32 * kMiB};

  // A GPU that a shard shares with a trainer switches between them whenever the shard adds
  // gradients, which costs 0.3 ms there and back. It does so once for every few frames, so a
  // shard's part of a batch goes in one frame, and the batches are large.
  const std::size_t batch = std::clamp(ModelBytes(spec) / 16, 16 * kMiB, 256 * kMiB);
  // The trainer queues kernels several layers ahead of the one that runs, and must not be held
  // back.
  const std::size_t ahead = std::max(4 * batch, 512 * kMiB);
  // A frame has a quarter to spare, since a batch's last tensor overshoots. With many trainers the
  // frames are smaller, since each trainer has a ring.
  return {batch, ahead, ahead, (batch + batch / 4) / std::max(shards, trainers)};
}

}  // namespace paramd::client
