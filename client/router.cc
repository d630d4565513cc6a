#include "client/router.h"

#include "core/dtype.h"
#include "core/mapping.h"
#include "core/status.h"

namespace paramd::client {
namespace {

// Linux allows a process 65,530 mappings, which its other jobs and its allocators need too.
constexpr std::size_t kMaxMappedRanges = 16'384;

}  // namespace

using transport::Transfer;

Router::Router(const v1::JobSpec& spec, std::uint32_t shard_count, const Pace& pace)
    : spec_(spec), placement_(spec, shard_count), pace_(pace) {}

absl::StatusOr<std::unique_ptr<Router>> Router::Connect(const v1::JobSpec& spec,
                                                        const std::vector<std::string>& addresses,
                                                        const std::string& transport,
                                                        const transport::Caller& caller,
                                                        const Pace& pace) {
  std::unique_ptr<Router> router(
      new Router(spec, static_cast<std::uint32_t>(addresses.size()), pace));
  for (const std::string& address : addresses) {
    ASSIGN_OR_RETURN(router->links_.emplace_back(), transport::Connect(address, transport, caller));
  }
  return router;
}

template <typename Send>
Pending Router::ForEachShard(std::span<const TensorData> tensors, const Send& send) {
  std::map<std::pair<std::uint32_t, v1::Part>, std::vector<Transfer>> requests;
  for (const TensorData& data : tensors) {
    const std::size_t size = SizeOf(data.dtype);
    for (const Piece& piece : placement_.PiecesOf(data.tensor)) {
      std::optional<StateShare> share;
      if (IsState(data.part)) share = ShareOf(spec_, piece, data.memory.view.size());
      const Buffer memory = share ? data.memory.Slice(share->offset, share->count)
                                  : data.memory.Slice(piece.offset * size, piece.count * size);
      requests[{piece.shard, data.part}].push_back({&piece, data.dtype, memory, share});
    }
  }
  Pending pending;
  for (auto& [key, transfers] : requests) {
    pending.push_back(send(key.first, key.second, std::move(transfers)));
  }
  return pending;
}

Pending Router::Gather(const v1::Stamp& stamp, std::span<const TensorData> into,
                       const Event& ready) {
  return ForEachShard(into, [&](std::uint32_t shard, v1::Part part, std::vector<Transfer> pieces) {
    return links_[shard]->Gather(stamp, part, std::move(pieces), ready);
  });
}

Pending Router::Pull(const v1::Stamp& stamp, std::span<const TensorData> into, const Event& ready) {
  return ForEachShard(into, [&](std::uint32_t shard, v1::Part, std::vector<Transfer> pieces) {
    return links_[shard]->Pull(stamp, std::move(pieces), ready);
  });
}

Pending Router::Write(const v1::Stamp& stamp, std::span<const TensorData> values) {
  return ForEachShard(values,
                      [&](std::uint32_t shard, v1::Part part, std::vector<Transfer> pieces) {
                        return links_[shard]->Write(stamp, part, std::move(pieces), Event());
                      });
}

Pending Router::Scatter(const v1::Stamp& stamp, std::uint32_t slot,
                        std::span<const TensorData> gradients, const Event& ready,
                        std::span<std::uint64_t> chunk_counts) {
  return ForEachShard(gradients, [&](std::uint32_t shard, v1::Part, std::vector<Transfer> pieces) {
    for (const Transfer& transfer : pieces) {
      chunk_counts[shard] += (transfer.piece->count + kChunkElements - 1) / kChunkElements;
    }
    return links_[shard]->Scatter(stamp, slot, std::move(pieces), ready);
  });
}

Pending Router::Confirm(const v1::Stamp& stamp, TensorId tensor) {
  Pending pending;
  for (const Piece& piece : placement_.PiecesOf(tensor)) {
    pending.push_back(links_[piece.shard]->Confirm(stamp, {&piece}));
  }
  return pending;
}

Pending Router::AwaitVersion(const v1::Stamp& stamp, TensorId tensor) {
  Pending pending;
  for (const Piece& piece : placement_.PiecesOf(tensor)) {
    transport::Link& link = *links_[piece.shard];
    if (link.settled_version() < stamp.version()) pending.push_back(link.Confirm(stamp, {&piece}));
  }
  return pending;
}

std::optional<Buffer> Router::Mapped(TensorId tensor, DeviceId device) {
  const MutexLock lock(mutex_);
  const auto [entry, is_new] = mappings_.try_emplace(tensor);
  if (is_new) entry->second = Map(tensor, device);
  return entry->second;
}

std::optional<Buffer> Router::Map(TensorId tensor, DeviceId device) {
  const std::size_t size = SizeOf(TensorOf(spec_, tensor).dtype());
  const std::span<const Piece> pieces = placement_.PiecesOf(tensor);
  std::vector<FileRange> ranges;
  for (const Piece& piece : pieces) {
    const transport::MappedWeights* arena = links_[piece.shard]->mapped_weights();
    if (arena == nullptr || arena->memory.view.device() != device) return std::nullopt;
    if (pieces.size() == 1) return arena->memory.Slice(piece.weight_at, piece.count * size);
    ranges.push_back({arena->fd, piece.weight_at, piece.count * size});
  }
  if (!device.is_host() || ranges.empty() || mapped_ranges_ + ranges.size() > kMaxMappedRanges)
    return std::nullopt;
  mapped_ranges_ += ranges.size();
  // This fails where pages are larger than kPageBytes. The weight is then copied instead.
  absl::StatusOr<Buffer> joined = MapShared(ranges, Access::kReadOnly);
  return joined.ok() ? std::optional(*std::move(joined)) : std::nullopt;
}

std::vector<v1::Route> Router::routes() const {
  std::vector<v1::Route> routes;
  routes.reserve(links_.size());
  for (const auto& link : links_) routes.push_back(link->route());
  return routes;
}

}  // namespace paramd::client
