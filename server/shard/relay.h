#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "core/tiers.h"
#include "server/shard/mirror.h"
#include "server/shard/node_sums.h"
#include "transport/backend.h"

namespace paramd::server {

// Stands in for one shard of one job towards the trainers of this daemon's node, for one epoch. So
// that shard's weights and gradient sums cross the network once a step, however many trainers and
// micro-batches the node has. It holds nothing but the attempt under way. Thread-safe.
class Relay final : public transport::JobBackend {
 public:
  // `shard` is a link to the layout's shard, and `sender` is this daemon's index.
  static absl::StatusOr<std::shared_ptr<Relay>> Start(Layout layout, const Tiers& tiers,
                                                      Device& device,
                                                      std::unique_ptr<transport::Link> shard,
                                                      v1::Stamp stamp, std::uint32_t sender);
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;
  ~Relay() override { shard_->Cancel(); }

  absl::StatusOr<transport::Readable> Gather(const v1::FrameHeader& request) override;
  absl::StatusOr<Event> Scatter(const v1::FrameHeader& request, const Buffer& payload) override;
  absl::StatusOr<Event> Write(const v1::FrameHeader& request, View payload) override;
  void AwaitChange(const v1::FrameHeader& request, std::chrono::milliseconds longest) override;
  const Arena& weights() const override { return weights_; }
  std::stop_token end_token() const override { return end_.get_token(); }

  std::vector<transport::Completion> Flush(const v1::Stamp& stamp) { return sums_.Flush(stamp); }

  // Hangs up on its trainers, and fails their last requests with UNAVAILABLE. They then rejoin.
  void End(const absl::Status& cause);
  absl::Status CheckRunning();

 private:
  Relay(Layout layout, Arena weights, Buffer sums, Device& device,
        std::unique_ptr<transport::Link> shard, v1::Stamp stamp, std::uint32_t sender);

  absl::Status CheckServes(const v1::Stamp& stamp);

  const Layout layout_;
  const v1::Stamp stamp_;
  const Arena weights_;
  const std::unique_ptr<transport::Link> shard_;
  Mirror mirror_;
  NodeSums sums_;
  std::stop_source end_;

  Mutex mutex_;
  absl::Status ended_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace paramd::server
