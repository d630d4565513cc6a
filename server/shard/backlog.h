#pragma once

#include <memory>
#include <vector>

#include "core/device.h"

namespace paramd::server {

// Gradients that a shard has taken but not yet added. When anyone waits for one of them, all are
// added together, since each use of a GPU interrupts the trainer that shares it. Calls must come
// one at a time, but any thread may wait for their events.
class Backlog {
 public:
  explicit Backlog(Stream& stream) : stream_(stream) {}
  Backlog(const Backlog&) = delete;
  Backlog& operator=(const Backlog&) = delete;
  ~Backlog() { Drop(); }

  // The event is reached once the segments have been added or dropped. `payload` is held that long.
  Event Take(const std::vector<kernels::AccumulateSegment>& segments, const Owner& payload);

  // Queues what is left on the stream. The caller must wait for the event.
  Event Flush();

  // After this, nothing that was taken before is queued on the stream.
  void Drop();

 private:
  class Batch;

  Stream& stream_;
  std::shared_ptr<Batch> latest_;
};

}  // namespace paramd::server
