#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "core/device.h"
#include "transport/nccl/library.h"
#include "transport/ring.h"

namespace paramd::transport::nccl {

enum class Side : std::uint8_t { kShard, kTrainer };  // The values are the NCCL ranks.

// The slots are large because each costs a round trip, in which a GPU could move tens of MiB.
inline constexpr RingShape kRing{.slot_bytes = 32 * kMiB, .up_slots = 2, .down_slots = 2};

// The ring is zeroed, since a peer can read it and the memory may have held another job.
absl::StatusOr<Ring> AllocateRing(Device& gpu);

// One side of an NCCL communicator between a shard and a trainer, which moves slots of `ring`.
//
// NCCL would wait for a dead peer for ever, so it is used without blocking and polled. Any failure
// aborts the communicator, and all later calls return it. Calls must come one at a time.
class Communicator {
 public:
  // It is polled while a call waits. Returning an error ends the call.
  using Watch = std::function<absl::Status()>;

  static absl::StatusOr<std::string> NewId();

  // Returns once the other side has joined too.
  static absl::StatusOr<std::unique_ptr<Communicator>> Join(const std::string& id, Side side,
                                                            Ring ring, Device& gpu,
                                                            const Watch& watch);

  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  // Returns once this side's part of the move is done. Both sides make the same calls.
  absl::Status Move(const v1::FrameHeader& request, const Watch& watch);

 private:
  using Clock = std::chrono::steady_clock;

  Communicator(const Library& library, Side side, Ring ring, Device& gpu,
               std::chrono::duration<double> timeout);

  // Polls until NCCL has nothing in progress and `done` is reached.
  absl::Status Await(const Event& done, Clock::time_point start, const Watch& watch) const;
  absl::Status AbortIfFailed(absl::Status status);

  const Library& library_;
  const Side side_;
  const Ring ring_;
  const std::shared_ptr<Stream> stream_;
  const std::chrono::duration<double> timeout_;
  Comm* comm_ = nullptr;
  absl::Status failure_;
};

}  // namespace paramd::transport::nccl
