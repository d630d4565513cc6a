#include "server/shard/relays.h"

#include <algorithm>
#include <chrono>
#include <vector>

#include "core/headroom.h"
#include "core/status.h"
#include "core/text.h"
#include "server/log.h"

namespace paramd::server {
namespace {

// Each of a node's trainers would otherwise wait in turn for a shard that does not answer.
constexpr std::chrono::seconds kPauseBetweenDials(10);

// The host memory that a relay leaves free, since giving way may cost a step. It has room for a
// standby or another job like this one, and for what an optimizer in the trainers may need: a
// second master, and two moments twice.
std::uint64_t SpareBytes(const Layout& own) {
  std::uint64_t bytes = own.footprint().total();
  for (std::size_t piece = 0; piece < own.pieces().size(); ++piece) {
    if (own.TensorAt(piece).updated_by_trainers()) {
      bytes += 5 * sizeof(float) * own.Whole(piece).count;
    }
  }
  return bytes;
}

}  // namespace

void Relays::SetAddresses(std::map<std::uint32_t, std::string> addresses) {
  const MutexLock lock(mutex_);
  addresses_ = std::move(addresses);
  failed_dials_.clear();
}

absl::StatusOr<std::shared_ptr<Relay>> Relays::Find(JobShard& own, const v1::Stamp& stamp,
                                                    std::uint32_t shard) {
  const Layout& job = own.memory();
  if (shard == index_ || shard >= job.shard_count() || job.shard() != index_) {
    return InvalidArgument("shard ", index_, " cannot relay shard ", shard);
  }
  const Key key(stamp.job_id(), shard);
  RETURN_IF_ERROR(own.CheckServes(stamp));
  RETURN_IF_ERROR(CheckRoomForRelay());
  if (auto running = FindRunning(key); !running.ok() || *running) return running;
  const MutexLock turn(starting_);
  if (auto running = FindRunning(key); !running.ok() || *running) return running;
  Layout layout(job.spec(), shard, job.shard_count());
  ASSIGN_OR_RETURN(const Tiers tiers, Reserve(key, layout, SpareBytes(job)));
  // An End that came before the reservation shows in this check, and a later one removes the entry.
  const absl::Status serves = own.CheckServes(stamp);
  absl::StatusOr<std::shared_ptr<Relay>> relay =
      serves.ok() ? Start(std::move(layout), tiers, own.device(), stamp) : serves;
  const MutexLock lock(mutex_);
  const auto entry = entries_.find(key);
  if (entry == entries_.end()) return Unavailable("the relay has ended");
  if (relay.ok()) {
    entry->second.relay = *relay;
  } else {
    entries_.erase(entry);
  }
  return relay;
}

absl::StatusOr<std::shared_ptr<Relay>> Relays::FindRunning(const Key& key) {
  const MutexLock lock(mutex_);
  const auto failure = failed_dials_.find(key.second);
  if (failure != failed_dials_.end() &&
      std::chrono::steady_clock::now() < failure->second.time + kPauseBetweenDials) {
    return failure->second.status;
  }
  const auto found = entries_.find(key);
  if (found == entries_.end() || !found->second.relay) return nullptr;
  const absl::Status running = found->second.relay->CheckRunning();
  if (running.ok()) return found->second.relay;
  found->second.relay->End(running);
  entries_.erase(found);
  return nullptr;
}

absl::StatusOr<Tiers> Relays::Reserve(const Key& key, const Layout& layout,
                                      std::uint64_t spare_bytes) {
  Footprint footprint = layout.footprint();
  footprint.state_bytes = 0;
  const MutexLock lock(mutex_);
  const std::uint64_t host_room = room_.host - std::min(room_.host, annexes_->used() + spare_bytes);
  const TierBytes limit{std::min(room_.gpu, most_.gpu), std::min(host_room, most_.host)};
  absl::StatusOr<Tiers> tiers = ChooseTiers(layout.spec(), footprint, limit, Reserved());
  if (!tiers.ok() && most_.host < host_room) {
    return ResourceExhausted("shard ", index_, " has a --relay-memory of ",
                             FormatBytes(most_.host));
  }
  if (!tiers.ok()) {
    return ResourceExhausted("shard ", index_, " would need ", FormatBytes(footprint.total()),
                             " for it, and ", FormatBytes(spare_bytes),
                             " to spare; raise its --memory-limit");
  }
  entries_[key].bytes = tiers->bytes;
  return tiers;
}

absl::StatusOr<std::shared_ptr<Relay>> Relays::Start(Layout layout, const Tiers& tiers,
                                                     const std::shared_ptr<Device>& device,
                                                     const v1::Stamp& stamp) {
  v1::Command::Source daemon;
  daemon.set_member(layout.shard());
  {
    const MutexLock lock(mutex_);
    const auto found = addresses_.find(layout.shard());
    if (!open_ || found == addresses_.end()) {
      return FailedPrecondition("this daemon cannot reach others");
    }
    daemon.set_address(found->second);
  }
  const auto await = [&](const transport::Completion& completion) -> absl::Status {
    const auto deadline = std::chrono::steady_clock::now() + kLongestDial;
    while (std::chrono::steady_clock::now() < deadline) {
      if (!Has({stamp.job_id(), daemon.member()})) return Unavailable("the relay has ended");
      if (const auto outcome = completion.Poll(std::chrono::milliseconds(50))) return *outcome;
    }
    const absl::Status silence =
        Unavailable("shard ", daemon.member(), " does not answer shard ", index_);
    const MutexLock lock(mutex_);
    failed_dials_[daemon.member()] = {silence, std::chrono::steady_clock::now()};
    return silence;
  };
  const transport::Caller caller{
      .stamp = stamp, .device = device, .await = await, .follows_shard = index_ > daemon.member()};
  ASSIGN_OR_RETURN(std::unique_ptr<transport::Link> link,
                   WhenThreadStarts([&] { return open_(daemon, caller); }));
  return Relay::Start(std::move(layout), tiers, *device, std::move(link), stamp, index_);
}

bool Relays::Has(const Key& key) const {
  const MutexLock lock(mutex_);
  return entries_.contains(key);
}

absl::Status Relays::Flush(const v1::Stamp& stamp) {
  std::vector<std::shared_ptr<Relay>> relays;
  {
    const MutexLock lock(mutex_);
    for (const auto& [key, entry] : entries_) {
      if (key.first == stamp.job_id() && entry.relay) relays.push_back(entry.relay);
    }
  }
  // One that has ended may have held nothing. If it did, the shard's ledger shows that.
  std::erase_if(relays, [](const auto& relay) { return !relay->CheckRunning().ok(); });
  std::vector<std::vector<transport::Completion>> sent;
  sent.reserve(relays.size());
  for (const auto& relay : relays) sent.push_back(relay->Flush(stamp));
  absl::Status result;
  for (std::size_t i = 0; i < relays.size(); ++i) {
    for (const transport::Completion& sums : sent[i]) {
      // A shard refuses only the sums of a void attempt.
      const absl::Status status = sums.Wait();
      if (status.ok() || absl::IsAborted(status)) continue;
      relays[i]->End(status);
      result.Update(relays[i]->CheckRunning());
    }
  }
  return result;
}

void Relays::End(std::optional<std::uint64_t> job_id) {
  const MutexLock lock(mutex_);
  std::erase_if(entries_, [&](const auto& each) {
    const auto& [key, entry] = each;
    if (job_id && key.first != *job_id) return false;
    if (entry.relay) entry.relay->End(Unavailable("its daemon no longer serves the job"));
    return true;
  });
}

void Relays::SetRoom(TierBytes room) {
  {
    const MutexLock lock(mutex_);
    room_ = room;
  }
  GiveWay();
}

void Relays::GiveWay() {
  const MutexLock lock(mutex_);
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto& [bytes, relay] = next->second;
    const TierBytes used = Used();
    const bool is_in_the_way =
        (bytes.gpu > 0 && used.gpu > room_.gpu) || (bytes.host > 0 && used.host > room_.host);
    if (is_in_the_way && relay) {
      relay->End(ResourceExhausted("a job needs its memory"));
      Log({Severity::kWarning, std::string(relay->CheckRunning().message())});
    }
    next = is_in_the_way ? entries_.erase(next) : std::next(next);
  }
}

TierBytes Relays::reserved() const {
  const MutexLock lock(mutex_);
  return Reserved();
}

TierBytes Relays::Reserved() const {
  TierBytes reserved;
  for (const auto& [key, entry] : entries_) {
    reserved.gpu += entry.bytes.gpu;
    reserved.host += entry.bytes.host;
  }
  return reserved;
}

TierBytes Relays::Used() const {
  TierBytes used = Reserved();
  used.host += annexes_->used();
  return used;
}

}  // namespace paramd::server
