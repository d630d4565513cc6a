#include "server/coordinator/cluster.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "core/status.h"

namespace paramd::server {

void Cluster::SetTime(Time now) {
  // Ticks come several times a second, so a longer gap means that the coordinator was stalled.
  uptime_ += std::clamp<Seconds>(now - now_, Seconds(0), Seconds(0.5));
  now_ = now;
}

std::vector<std::uint32_t> Cluster::MissingShards(std::uint32_t count) const {
  std::vector<std::uint32_t> missing;
  for (std::uint32_t shard = 0; shard < count; ++shard) {
    if (!members.contains(shard)) missing.push_back(shard);
  }
  return missing;
}

std::size_t Cluster::CountNodes() const {
  std::set<std::string> nodes;
  for (const auto& [index, member] : members) {
    if (index < size) nodes.insert(member.hello.node_id());
  }
  return nodes.size();
}

void Cluster::Challenge(std::uint32_t index) {
  Member& member = members.at(index);
  if (member.challenged_at) return;
  member.challenged_at = uptime_;
  v1::Command ping;
  ping.set_id(NewIds(1));
  ping.mutable_ping();
  effects_.SendToShard(index, ping);
}

bool Cluster::IsSilent(const Member& member) const {
  constexpr Seconds kLongestChallenge(2);  // A daemon answers a ping at once.
  return member.challenged_at && uptime_ - *member.challenged_at > kLongestChallenge;
}

Orders Cluster::ToEveryShard(const v1::Command& command) const {
  Orders orders;
  for (std::uint32_t shard = 0; shard < size; ++shard) orders.push_back({shard, command});
  return orders;
}

void Cluster::Tell(const Orders& orders) {
  for (const auto& [member, command] : orders) effects_.SendToShard(member, command);
}

Task Cluster::Ask(std::string job, Orders orders, Answers* answers) {
  Round round(*this, std::move(job), std::move(orders));
  co_await Until([&] { return round.done(); });
  if (answers != nullptr) *answers = round.TakeAnswers();
  co_return round.status();
}

Task Cluster::OnDisk(std::string job, std::function<absl::Status(const snapshot::Store&)> work) {
  absl::Status status;
  Task task = OnDisk<absl::Status>(std::move(job), std::move(work), status);
  co_return co_await task;
}

Task Cluster::UseDisk(std::string job, std::function<void(const snapshot::Store&)> work) {
  struct Outcome {
    bool displaced = false;
    bool done = false;
  };
  const auto outcome = std::make_shared<Outcome>();
  auto run = [outcome, work = std::move(work)](const snapshot::Store& store) {
    work(store);
    outcome->displaced = store.displaced();
  };
  auto done = [this, outcome, job] {
    outcome->done = true;
    displaced |= outcome->displaced;
    Wake(job);
  };
  disk_.Add({std::move(job), std::move(run), std::move(done)}, uptime_);
  co_await Until([&] { return outcome->done; });
  co_return absl::OkStatus();
}

std::optional<std::string> Cluster::TakeWoken() {
  if (woken_.empty()) return std::nullopt;
  return std::move(woken_.extract(woken_.begin()).value());
}

absl::Status Cluster::CheckDiskAnswers(const std::string& job) const {
  if (!disk_.IsStuckSince(job, uptime_ - settings_.disk_timeout)) return absl::OkStatus();
  return DeadlineExceeded("the coordinator's disk has not answered for ",
                          settings_.disk_timeout.count(), " s; see --disk-timeout");
}

}  // namespace paramd::server
