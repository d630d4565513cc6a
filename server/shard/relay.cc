#include "server/shard/relay.h"

#include "core/status.h"

namespace paramd::server {

absl::StatusOr<std::shared_ptr<Relay>> Relay::Start(Layout layout, const Tiers& tiers,
                                                    Device& device,
                                                    std::unique_ptr<transport::Link> shard,
                                                    v1::Stamp stamp, std::uint32_t sender) {
  const Footprint footprint = layout.footprint();
  ASSIGN_OR_RETURN(Arena weights, device.AllocateArena(footprint.weight_bytes, tiers.weights,
                                                       /*exportable=*/true));
  ASSIGN_OR_RETURN(Arena sums,
                   device.AllocateArena(footprint.sum_bytes, tiers.sums, /*exportable=*/false));
  return std::shared_ptr<Relay>(new Relay(std::move(layout), std::move(weights),
                                          std::move(sums.memory), device, std::move(shard),
                                          std::move(stamp), sender));
}

Relay::Relay(Layout layout, Arena weights, Buffer sums, Device& device,
             std::unique_ptr<transport::Link> shard, v1::Stamp stamp, std::uint32_t sender)
    : layout_(std::move(layout)),
      stamp_(std::move(stamp)),
      weights_(std::move(weights)),
      shard_(std::move(shard)),
      mirror_(layout_, weights_.memory, *shard_),
      sums_(layout_, std::move(sums), device, *shard_, sender) {}

void Relay::End(const absl::Status& cause) {
  {
    const MutexLock lock(mutex_);
    ended_.Update(cause);
  }
  shard_->Cancel();
  end_.request_stop();
}

absl::Status Relay::CheckRunning() {
  const MutexLock lock(mutex_);
  ended_.Update(mirror_.failure());
  ended_.Update(shard_->failure());
  if (ended_.ok()) return absl::OkStatus();
  return Unavailable("the relay for shard ", layout_.shard(), " has ended: ", ended_.message());
}

absl::Status Relay::CheckServes(const v1::Stamp& stamp) {
  RETURN_IF_ERROR(CheckRunning());
  return CheckSameJob(stamp, stamp_);
}

absl::StatusOr<transport::Readable> Relay::Gather(const v1::FrameHeader& request) {
  RETURN_IF_ERROR(CheckServes(request.stamp()));
  return mirror_.Gather(request);
}

absl::StatusOr<Event> Relay::Scatter(const v1::FrameHeader& request, const Buffer& payload) {
  RETURN_IF_ERROR(CheckServes(request.stamp()));
  return sums_.Scatter(request, payload);
}

absl::StatusOr<Event> Relay::Write(const v1::FrameHeader& /*request*/, View /*payload*/) {
  return InvalidArgument("a relay takes no writes");
}

void Relay::AwaitChange(const v1::FrameHeader& request, std::chrono::milliseconds longest) {
  if (request.has_gather()) return mirror_.Await(request, longest);
  sums_.Await(request, longest);
}

}  // namespace paramd::server
