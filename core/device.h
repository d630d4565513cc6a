// Where tensors live and kernels run. Streams are asynchronous on every device, the host too, so
// code that forgets to wait fails without a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/mapping.h"
#include "core/unique_fd.h"
#include "core/view.h"
#include "kernels/optimizer.h"

namespace paramd {

// A point in a stream. It is copyable and thread-safe. A default event counts as reached.
class Event {
 public:
  class State {
   public:
    virtual ~State() = default;
    virtual bool Reached() = 0;
    virtual absl::Status Wait() = 0;
  };

  Event() = default;
  explicit Event(std::shared_ptr<State> state) : state_(std::move(state)) {}

  // Whether Wait would return at once.
  bool Reached() const { return !state_ || state_->Reached(); }
  // An error means that the device has failed, and that none of its work can be trusted.
  absl::Status Wait() const { return state_ ? state_->Wait() : absl::OkStatus(); }

  State* state() const { return state_.get(); }

 private:
  std::shared_ptr<State> state_;
};

// Runs work in the order given. Calls return at once, and the work is only sure to have run when
// a later event has been waited for; its memory must live until then. Thread-safe.
class Stream {
 public:
  // Finishes the queued work.
  virtual ~Stream() = default;

  // The views must have equal sizes. Either may be any host memory, but pinned memory is fastest.
  virtual void Copy(View to, View from) = 0;
  // Fills the device's own memory, or host memory that it has pinned, with zeros.
  virtual void Clear(View memory) = 0;

  // Kernels take the device's own memory, or host memory that it has pinned.
  virtual void Convert(std::vector<kernels::ConvertSegment> segments) = 0;
  // Segments may have the very same sum, and are then added in order.
  virtual void Accumulate(std::vector<kernels::AccumulateSegment> segments) = 0;
  // Updates the tiles that are not marked as updated, so running it again finishes it. No tile that
  // uses the journal may be torn.
  virtual void Update(std::vector<kernels::UpdateSegment> segments, kernels::Journal journal) = 0;
  // Restores the master and the moments of each torn tile from its lane, and marks the tile as
  // untouched. The 16-bit weights are left for the next update to overwrite. It is safe to kill,
  // and to repeat.
  virtual void UndoTornTiles(std::vector<kernels::UpdateSegment> segments,
                             kernels::Journal journal) = 0;
  virtual void Rescale(std::vector<kernels::RescaleSegment> segments) = 0;
  // Leaves each segment's partial norm, a double, at the start of `workspace`.
  virtual void Measure(std::vector<kernels::NormSegment> segments, kernels::VectorNorm norm,
                       View workspace) = 0;

  // Calls `launch` at once with the cudaStream_t, while the stream's GPU is current. This is for a
  // library that queues work itself. It fails on the host.
  virtual absl::Status Launch(absl::FunctionRef<absl::Status(void* native)> launch) = 0;

  // Later work starts only once `event`, of any stream, is reached.
  virtual void WaitFor(Event event) = 0;
  virtual Event Record() = 0;
};

// Copies, and waits for the copy and the stream's earlier work.
inline absl::Status CopyNow(Stream& stream, View to, View from) {
  stream.Copy(to, from);
  return stream.Record().Wait();
}

// Where an arena lives. On the host device both are plain host memory.
enum class Tier : std::uint8_t { kDevice, kPinnedHost };

// A long-lived allocation that a shard lays a job's pieces out in.
struct Arena {
  Buffer memory;
  // A descriptor from which other processes can map the arena, or the reason why there is none. It
  // stays open for as long as the memory lives. That of host memory is read-only; for a GPU's, the
  // importer chooses.
  absl::StatusOr<int> export_fd;
  // A descriptor that keeps the memory alive in any process that holds it, or the reason why there
  // is none. It stays open for as long as the memory lives. It gives write access, so it is only
  // for AdoptArena.
  absl::StatusOr<int> lasting_fd;
};

// Thread-safe. Buffers and streams may outlive their device.
class Device {
 public:
  virtual ~Device() = default;

  virtual DeviceId id() const = 0;

  // The memory is uninitialised, and aligned for any kernel.
  virtual absl::StatusOr<Buffer> Allocate(std::size_t bytes) = 0;

  // Like Allocate, but returns pinned host memory, for bytes on their way to or from the device.
  virtual absl::StatusOr<Buffer> AllocateStaging(std::size_t bytes) = 0;

  // Pins host memory until the result's last owner is gone. The memory must consist of whole
  // mappings that nothing else pins, since no page can be pinned twice.
  virtual absl::StatusOr<Buffer> Pin(Buffer memory, Access access) = 0;

  // The arena is zeroed, and backed by real memory before this returns.
  virtual absl::StatusOr<Arena> AllocateArena(std::size_t bytes, Tier tier, bool exportable) = 0;

  // Maps the arena of which `fd` is the `lasting_fd`, with its contents. The size and the tier must
  // be those that it was allocated with, and whoever used it before must have stopped. Nothing is
  // copied, and only pinning takes time that grows with the size.
  virtual absl::StatusOr<Arena> AdoptArena(UniqueFd fd, std::size_t bytes, Tier tier,
                                           bool exportable) = 0;

  // How many lanes to give the journal of that many trainable elements. It is at least 1.
  virtual std::size_t JournalLanes(std::uint64_t elements) const = 0;

  virtual std::unique_ptr<Stream> NewStream() = 0;

  virtual std::size_t MeasureWorkspaceBytes(
      std::span<const kernels::NormSegment> segments) const = 0;
};

}  // namespace paramd
