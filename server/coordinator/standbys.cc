#include "server/coordinator/standbys.h"

#include <algorithm>
#include <cmath>

#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"
#include "server/coordinator/recording.h"
#include "server/coordinator/saving.h"

namespace paramd::server {
namespace {

// A commit waits for one slice of each standby: whole pieces, until they have this many bytes.
constexpr std::uint64_t kFillSliceBytes = 64 * kMiB;
constexpr Seconds kStandbyPause(5);
// Steps wait for each try to reach a primary, so the pause doubles up to this while tries fail.
constexpr Seconds kLongestStandbyPause(320);
// A GPU and a CPU add the squares in different orders.
constexpr double kNormTolerance = 1e-9;

using Standbys = std::map<std::uint32_t, Copy>;

std::uint64_t FreeHostBytes(const Cluster& cluster, std::uint32_t member) {
  std::uint64_t used = StandbyBytes(cluster, member);
  for (const auto& [name, job] : cluster.jobs) {
    if (!job->footprints.empty()) used += job->footprints[member].host;
  }
  const std::uint64_t limit = cluster.members.at(member).hello.limit_bytes();
  return limit - std::min(limit, used);
}

// Finds a daemon for every standby that is missing, or for none, since a job survives a node only
// with all of them. Each goes where most memory is free.
absl::StatusOr<Standbys> PlaceStandbys(const Job& job) {
  const Cluster& cluster = job.cluster;
  std::vector<std::uint64_t> free;
  free.reserve(cluster.size);
  for (std::uint32_t member = 0; member < cluster.size; ++member) {
    free.push_back(FreeHostBytes(cluster, member));
  }
  const Placement placement(job.spec, cluster.size);
  Standbys placed;
  for (std::uint32_t shard = 0; shard < cluster.size; ++shard) {
    if (job.copies.standbys.contains(shard)) continue;
    const std::uint64_t bytes = placement.footprint(shard).total();
    std::optional<Copy> best;
    for (std::uint32_t distance = 1; distance < cluster.size; ++distance) {
      const Copy candidate{.member = (shard + distance) % cluster.size, .host_bytes = bytes};
      if (!IsApart(cluster, shard, candidate) || free[candidate.member] < bytes) continue;
      if (!best || free[candidate.member] > free[best->member]) best = candidate;
    }
    if (!best) {
      return ResourceExhausted("no daemon on another node has ", FormatBytes(bytes),
                               " free for a standby of shard ", shard, "; raise --memory-limit");
    }
    free[best->member] -= bytes;
    placed[shard] = *best;
  }
  return placed;
}

void NoteFailure(Job& job, const std::string& why) {
  job.tend_standbys_at = job.cluster.uptime() + std::max(kStandbyPause, job.standby_pause);
  if (std::exchange(job.why_no_standby, why) != why) {
    job.Log(Severity::kWarning, "it would not survive the loss of a node, since " + why);
  }
}

// Sends each standby its command; both maps are by shard. Another job may retire standbys
// meanwhile, so `answers` has only those that are left.
Task AskStandbys(Job& job, std::map<std::uint32_t, v1::Command> commands,
                 std::map<std::uint32_t, v1::ShardMessage::Answer>& answers) {
  Orders orders;
  for (const auto& [shard, command] : commands) {
    orders.push_back(job.copies.standbys.at(shard).With(command));
  }
  Answers all;
  Task ask = job.cluster.Ask(job.name, std::move(orders), &all);
  (co_await ask).IgnoreError();
  for (auto answer = all.begin(); const auto& [shard, command] : commands) {
    if (job.copies.standbys.contains(shard)) answers[shard] = *answer;
    ++answer;
  }
  co_return absl::OkStatus();
}

Task RetireFailed(Job& job, const std::map<std::uint32_t, v1::ShardMessage::Answer>& answers) {
  std::vector<std::uint32_t> failed;
  std::string why;
  for (const auto& [shard, answer] : answers) {
    if (!answer.has_error()) continue;
    failed.push_back(shard);
    why = absl::StrCat("the standby of shard ", shard, " failed: ", answer.error().message());
  }
  if (!failed.empty()) {
    job.standby_pause = std::clamp(2 * job.standby_pause, kStandbyPause, kLongestStandbyPause);
  }
  return RetireStandbys(job, failed, why);
}

Task AddStandbys(Job& job, Standbys placed) {
  std::map<std::uint32_t, v1::Command> commands;
  for (auto& [shard, standby] : placed) {
    standby.id = job.cluster.Random();
    standby.unfilled = true;
    job.copies.standbys[shard] = standby;
    v1::Command::Allocate& allocate = *(commands[shard] = job.NewCommand()).mutable_allocate();
    *allocate.mutable_spec() = job.spec;
    allocate.set_shard_count(job.cluster.size);
    allocate.set_standby_of(job.view.stamp().job_id());
    allocate.set_shard(shard);
    allocate.set_unfilled(true);
  }
  job.record.appended_bytes.reset();
  std::map<std::uint32_t, v1::ShardMessage::Answer> answers;
  Task ask = AskStandbys(job, std::move(commands), answers);
  CO_RETURN_IF_ERROR(co_await ask);
  CO_RETURN_IF_ERROR(co_await RetireFailed(job, answers));
  if (placed.contains(0)) CO_RETURN_IF_ERROR(co_await RecordAnew(job));
  co_return absl::OkStatus();
}

Task FillSlice(Job& job) {
  std::map<std::uint32_t, v1::Command> commands;
  for (const auto& [shard, standby] : job.copies.standbys) {
    if (!standby.unfilled) continue;
    v1::Command::Fill& fill = *(commands[shard] = job.NewCommand()).mutable_fill();
    *fill.mutable_source() = SourceFor(job.cluster, job.copies.primaries[shard]);
    fill.set_most_bytes(kFillSliceBytes);
    *fill.mutable_state_bytes() = job.state.state_bytes();
  }
  std::map<std::uint32_t, v1::ShardMessage::Answer> answers;
  Task ask = AskStandbys(job, std::move(commands), answers);
  CO_RETURN_IF_ERROR(co_await ask);
  for (const auto& [shard, answer] : answers) {
    if (answer.has_error() || answer.unfilled()) continue;
    Copy& standby = job.copies.standbys.at(shard);
    standby.unfilled = false;
    job.Log(Severity::kInfo,
            absl::StrCat("shard ", shard, " has a standby on shard ", standby.member));
  }
  co_return co_await RetireFailed(job, answers);
}

bool Agree(double a, double b) {
  if (!std::isfinite(a) || !std::isfinite(b)) return std::isfinite(a) == std::isfinite(b);
  return std::abs(a - b) <= kNormTolerance * a;
}

bool HasSomethingToLose(const Job& job) {
  return !HeadIsCurrent(job) || std::ranges::any_of(job.trainers, [](const auto& entry) {
    return entry.second.may_train;
  });
}

}  // namespace

std::uint64_t StandbyBytes(const Cluster& cluster, std::uint32_t member) {
  std::uint64_t bytes = 0;
  for (const auto& [name, job] : cluster.jobs) {
    for (const auto& [shard, standby] : job->copies.standbys) {
      if (standby.member == member) bytes += standby.host_bytes;
    }
  }
  return bytes;
}

v1::Command::Source SourceFor(const Cluster& cluster, const Copy& copy) {
  v1::Command::Source source;
  source.set_member(copy.member);
  source.set_address(cluster.members.at(copy.member).hello.address());
  source.set_id(copy.id);
  return source;
}

bool IsApart(const Cluster& cluster, std::uint32_t shard, const Copy& standby) {
  return standby.member < cluster.size && cluster.members.at(standby.member).hello.node_id() !=
                                              cluster.members.at(shard).hello.node_id();
}

bool TendStandbys(Job& job) {
  const Cluster& cluster = job.cluster;
  if (!job.operations.idle() || !job.CheckUsable().ok()) return false;
  if (std::ranges::any_of(job.copies.standbys,
                          [](const auto& entry) { return entry.second.unfilled; })) {
    job.operations.Enqueue({"copying", FillSlice(job)});
    return true;
  }
  if (job.copies.standbys.size() == cluster.size) {
    job.why_no_standby.clear();
    job.standby_pause = {};
    return false;
  }
  if (cluster.uptime() < job.tend_standbys_at || !cluster.wanting_room.empty() ||
      !HasSomethingToLose(job)) {
    return false;
  }
  if (cluster.CountNodes() < 2) {
    job.tend_standbys_at = Seconds::max();  // Nodes change only with the epoch.
    return false;
  }
  absl::StatusOr<Standbys> placed = PlaceStandbys(job);
  if (!placed.ok()) {
    NoteFailure(job, std::string(placed.status().message()));
    return false;
  }
  job.operations.Enqueue({"copying", AddStandbys(job, *std::move(placed))});
  return true;
}

Task SealStandbys(Job& job, v1::Command seal, Answers sealed) {
  std::map<std::uint32_t, v1::Command> commands;
  for (const auto& [shard, standby] : job.copies.standbys) {
    *(commands[shard] = seal).mutable_seal()->mutable_source() =
        SourceFor(job.cluster, job.copies.primaries[shard]);
  }
  std::map<std::uint32_t, v1::ShardMessage::Answer> answers;
  Task ask = AskStandbys(job, std::move(commands), answers);
  CO_RETURN_IF_ERROR(co_await ask);
  v1::Command ping;
  ping.mutable_ping();
  Orders pings;
  for (auto& [shard, answer] : answers) {
    if (!answer.has_error() && !Agree(sealed[shard].sum_squares(), answer.sum_squares())) {
      *answer.mutable_error() = ToProto(DataLoss("its sums differ from the primary's"));
    }
    if (answer.has_error()) pings.push_back({shard, ping});
  }
  // A standby also fails when its primary has just been lost, and is then the only copy. In that
  // case the ping goes unanswered until the epoch ends.
  Task confirm = job.cluster.Ask(job.name, std::move(pings));
  (co_await confirm).IgnoreError();
  co_return co_await RetireFailed(job, answers);
}

Task RetireStandbys(Job& job, const std::vector<std::uint32_t>& shards, const std::string& why) {
  v1::Command command = job.NewCommand();
  command.mutable_drop();
  Orders orders;
  for (const std::uint32_t shard : shards) {
    if (const auto retired = job.copies.standbys.extract(shard)) {
      orders.push_back(retired.mapped().With(command));
    }
  }
  if (!orders.empty()) NoteFailure(job, why);
  return job.cluster.Ask(job.name, std::move(orders));
}

}  // namespace paramd::server
