#include "client/router.h"

#include <algorithm>

#include "core/dtype.h"
#include "core/mapping.h"
#include "core/status.h"
#include "transport/kind.h"

namespace paramd::client {
namespace {

// Linux allows a process 65,530 mappings, which its other jobs and its allocators need too.
constexpr std::size_t kMaxMappedRanges = 16'384;

bool SharesMemory(const transport::Link& link) {
  const std::string name = link.route().transport();
  return name == NameOf(transport::Kind::kShm) || name == NameOf(transport::Kind::kCudaIpc);
}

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
    Way& way = router->ways_.emplace_back();
    ASSIGN_OR_RETURN(way.direct, transport::Connect(address, transport, caller));
    way.route = way.direct->route();
  }
  return router;
}

absl::Status Router::UseRelays(const std::vector<std::string>& addresses,
                               const std::vector<std::string>& nodes, const std::string& own_node,
                               const std::string& transport, transport::Caller caller) {
  std::vector<std::uint32_t> near;
  std::vector<std::uint32_t> far;
  for (std::uint32_t shard = 0; shard < ways_.size(); ++shard) {
    const bool is_near =
        SharesMemory(*ways_[shard].direct) || (shard < nodes.size() && nodes[shard] == own_node);
    (is_near ? near : far).push_back(shard);
  }
  // Each trainer of a node makes the same choice, so they share the relays.
  for (std::size_t i = 0; i < far.size() && !near.empty(); ++i) {
    const std::uint32_t relay = near[i % near.size()];
    Way& way = ways_[far[i]];
    caller.relayed_shard = far[i];
    auto link = transport::Connect(addresses[relay], transport, caller);
    if (absl::IsCancelled(link.status()) || absl::IsDeadlineExceeded(link.status())) {
      return link.status();
    }
    if (!link.ok()) {
      way.route.set_fallback_reason(absl::StrCat("no relay: ", link.status().message()));
      // A daemon that cannot reach the others would take as long to find that out for each.
      if (absl::IsResourceExhausted(link.status())) continue;
      break;
    }
    way.relayed = *std::move(link);
    way.route.set_transport("relay");
    way.route.clear_fallback_reason();
  }
  return absl::OkStatus();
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
    return ways_[shard].direct->Gather(stamp, part, std::move(pieces), ready);
  });
}

Pending Router::Pull(const v1::Stamp& stamp, std::span<const TensorData> into, const Event& ready) {
  return ForEachShard(into, [&](std::uint32_t shard, v1::Part, std::vector<Transfer> pieces) {
    return ways_[shard].nearest().Pull(stamp, std::move(pieces), ready);
  });
}

Pending Router::Write(const v1::Stamp& stamp, std::span<const TensorData> values) {
  return ForEachShard(values,
                      [&](std::uint32_t shard, v1::Part part, std::vector<Transfer> pieces) {
                        return ways_[shard].direct->Write(stamp, part, std::move(pieces), Event());
                      });
}

Pending Router::Scatter(const v1::Stamp& stamp, std::uint32_t slot,
                        std::span<const TensorData> gradients, const Event& ready,
                        std::span<std::uint64_t> chunk_counts) {
  return ForEachShard(gradients, [&](std::uint32_t shard, v1::Part, std::vector<Transfer> pieces) {
    for (const Transfer& transfer : pieces) {
      chunk_counts[shard] += (transfer.piece->count + kChunkElements - 1) / kChunkElements;
    }
    return ways_[shard].nearest().Scatter(stamp, slot, std::move(pieces), ready);
  });
}

Pending Router::Confirm(const v1::Stamp& stamp, TensorId tensor) {
  Pending pending;
  for (const Piece& piece : placement_.PiecesOf(tensor)) {
    pending.push_back(ways_[piece.shard].nearest().Confirm(stamp, {&piece}));
  }
  return pending;
}

Pending Router::AwaitVersion(const v1::Stamp& stamp, TensorId tensor, bool is_constant) {
  Pending pending;
  for (const Piece& piece : placement_.PiecesOf(tensor)) {
    if (is_constant && !ways_[piece.shard].relayed) continue;
    transport::Link& link = ways_[piece.shard].nearest();
    // Asking a relay that has ended fails, so that its reader lets go of the mirror.
    if (link.settled_version() < stamp.version() ||
        (ways_[piece.shard].relayed && !link.failure().ok())) {
      pending.push_back(link.Confirm(stamp, {&piece}));
    }
  }
  return pending;
}

bool Router::MayBeUpdating(const v1::Stamp& stamp, TensorId tensor) const {
  return std::ranges::any_of(placement_.PiecesOf(tensor), [&](const Piece& piece) {
    const Way& way = ways_[piece.shard];
    return !way.relayed && way.direct->settled_version() < stamp.version();
  });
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
    const transport::MappedWeights* arena = ways_[piece.shard].nearest().mapped_weights();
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
  routes.reserve(ways_.size());
  for (const Way& way : ways_) routes.push_back(way.route);
  return routes;
}

bool Router::uses_relays() const {
  return std::ranges::any_of(ways_, [](const Way& way) { return way.relayed != nullptr; });
}

absl::Status Router::CheckRelays() const {
  for (const Way& way : ways_) {
    if (way.relayed) RETURN_IF_ERROR(way.relayed->failure());
  }
  return absl::OkStatus();
}

bool Router::scatters_over_network() const {
  return std::ranges::any_of(ways_, [](const Way& way) { return !SharesMemory(way.nearest()); });
}

}  // namespace paramd::client
