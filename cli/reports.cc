#include "cli/reports.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <ctime>
#include <map>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "cli/table.h"
#include "core/text.h"

namespace paramd::cli {
namespace {

constexpr Table::Align kRight = Table::Align::kRight;

// For example "950" or "81.9M".
std::string FormatCount(std::uint64_t count) {
  constexpr std::array kUnits = {"K", "M", "B", "T"};
  if (count < 1000) return absl::StrCat(count);
  double value = static_cast<double>(count) / 1000;
  std::size_t unit = 0;
  for (; value >= 999.95 && unit + 1 < kUnits.size(); ++unit) value /= 1000;
  return absl::StrFormat("%.1f%s", value, kUnits.at(unit));
}

std::string FormatTime(std::int64_t unix_ms) {
  const std::time_t seconds = unix_ms / 1000;
  std::tm local = {};
  std::array<char, 64> text = {};
  if (localtime_r(&seconds, &local) == nullptr) return "";
  return {text.data(), std::strftime(text.data(), text.size(), "%F %T %Z", &local)};
}

std::string FormatNorm(const v1::StepOutcome& outcome) {
  return absl::StrFormat("%.4g%s", outcome.grad_norm(), outcome.skipped() ? " (skipped)" : "");
}

// For example "1.0 GiB of 8.0 GiB".
std::string FormatUse(std::uint64_t reserved, std::uint64_t limit) {
  return limit == 0 ? "" : FormatBytes(reserved) + " of " + FormatBytes(limit);
}

std::string ShardsTable(const v1::ClusterStatus& cluster) {
  Table table({{"SHARD"},
               {"STATE"},
               {"ADDRESS"},
               {"NODE"},
               {"DEVICE"},
               {"HOST MEMORY", kRight},
               {"GPU MEMORY", kRight}});
  for (const v1::ShardStatus& shard : cluster.shards()) {
    const char* const state = shard.up() ? "up" : "down";
    table.Add({absl::StrCat(shard.index()), shard.spare() ? "spare" : state, shard.address(),
               shard.node(), shard.device(), FormatUse(shard.reserved_bytes(), shard.limit_bytes()),
               FormatUse(shard.gpu_reserved_bytes(), shard.gpu_limit_bytes())});
  }
  return table.ToString();
}

std::string FormatJobMemory(const v1::JobStatus& job) {
  if (job.gpu_reserved_bytes() == 0) return FormatBytes(job.reserved_bytes());
  return absl::StrCat(FormatBytes(job.reserved_bytes()), " (",
                      FormatBytes(job.gpu_reserved_bytes()), " on GPUs)");
}

// For example "survives a killed daemon, but no lost node: all shards are on one node".
std::string FormatSurvival(const v1::JobStatus& job) {
  const std::string why = Printable(job.why_not_more());
  switch (job.survives()) {
    case v1::CONNECTION:
      return "survives a lost connection, but no killed daemon: " + why;
    case v1::DAEMON:
      return "survives killed daemons, but no lost node: " + why;
    case v1::NODE:
      return "survives killed daemons and the loss of one node";
    case v1::CLUSTER:
      return "survives the loss of every node, since its head is up to date";
    default:
      return "may survive no fault: " + why;
  }
}

// Returns one name if all shards use the same transport, else one for each shard: "shm, grpc".
std::string Transports(const v1::TrainerStatus& trainer) {
  std::vector<std::string> names;
  for (const v1::Route& route : trainer.routes()) names.push_back(route.transport());
  if (std::ranges::adjacent_find(names, std::not_equal_to()) == names.end()) names.resize(1);
  return absl::StrJoin(names, ", ");
}

// Lists each reason once, as in "shards 1, 2: it is on another host".
std::string Fallbacks(const v1::TrainerStatus& trainer) {
  std::map<std::string, std::vector<std::uint32_t>> shards_by_reason;
  for (int shard = 0; shard < trainer.routes_size(); ++shard) {
    const std::string& reason = trainer.routes(shard).fallback_reason();
    if (!reason.empty()) shards_by_reason[reason].push_back(shard);
  }
  return absl::StrJoin(shards_by_reason, "; ", [](std::string* text, const auto& entry) {
    const auto& [reason, shards] = entry;
    absl::StrAppend(text, NameShards(shards), ": ", reason);
  });
}

// Returns an empty string if there are no trainers.
std::string TrainersTable(const v1::ClusterStatus& cluster) {
  Table table({{"TRAINER"}, {"JOB"}, {"RANK"}, {"LAST SLOT", kRight}, {"TRANSPORT"}, {"FALLBACK"}});
  bool any = false;
  for (const v1::JobStatus& job : cluster.jobs()) {
    for (const v1::TrainerStatus& trainer : job.trainers()) {
      std::string rank = trainer.elastic() ? "elastic" : "";
      if (trainer.has_rank()) rank = absl::StrCat(trainer.rank(), " of ", job.world_size());
      const std::string slot =
          trainer.has_slot_seconds() ? absl::StrFormat("%.2f s", trainer.slot_seconds()) : "";
      table.Add({trainer.label(), job.name(), rank, slot, Transports(trainer), Fallbacks(trainer)});
      any = true;
    }
  }
  return any ? table.ToString() : "";
}

}  // namespace

std::string StatusReport(const v1::ClusterStatus& cluster) {
  const std::string trainers = TrainersTable(cluster);
  return absl::StrCat("paramd ", Printable(cluster.version()), ", epoch ", cluster.epoch(), ", ",
                      cluster.ready() ? "ready" : "not ready", "\nSnapshots are in ",
                      Printable(cluster.snapshot_dir()), "\n\n", ShardsTable(cluster), "\n",
                      JobsReport(cluster), trainers.empty() ? "" : "\n", trainers);
}

std::string JobsReport(const v1::ClusterStatus& cluster) {
  if (cluster.jobs().empty()) return "No jobs.\n";
  Table table({{"JOB"},
               {"PHASE"},
               {"STEP", kRight},
               {"GRAD NORM", kRight},
               {"PARAMS", kRight},
               {"TRAINABLE", kRight},
               {"MEMORY", kRight},
               {"TRAINERS", kRight},
               {"HEAD"}});
  std::string notes;
  for (const v1::JobStatus& job : cluster.jobs()) {
    table.Add({job.name(), job.phase(), absl::StrCat(job.step()),
               job.has_last() ? FormatNorm(job.last()) : "", FormatCount(job.elements()),
               FormatCount(job.trainable_elements()), FormatJobMemory(job),
               absl::StrCat(job.trainers_size()), job.head()});
    if (!job.detail().empty()) {
      absl::StrAppend(&notes, Printable(job.name()), ": ", Printable(job.detail()), "\n");
    }
    if (job.survives() != v1::SURVIVAL_UNKNOWN || job.detail().empty()) {
      absl::StrAppend(&notes, Printable(job.name()), ": ", FormatSurvival(job), "\n");
    }
    if (!job.snapshot_error().empty()) {
      absl::StrAppend(&notes, Printable(job.name()),
                      ": the latest snapshot failed: ", Printable(job.snapshot_error()), "\n");
    }
  }
  return absl::StrCat(table.ToString(), "\n", notes);
}

std::string HistoryReport(const v1::History& history) {
  if (history.steps().empty()) return "No steps.\n";
  Table table({{"STEP", kRight}, {"GRAD NORM", kRight}, {"ITEMS", kRight}});
  for (const v1::StepOutcome& outcome : history.steps()) {
    table.Add({absl::StrCat(outcome.step()), FormatNorm(outcome), absl::StrCat(outcome.items())});
  }
  return table.ToString();
}

std::string SnapshotsReport(const v1::SnapshotList& list) {
  if (list.snapshots().empty()) return "No snapshots.\n";
  Table table({{"SNAPSHOT"}, {"STEP", kRight}, {"SIZE", kRight}, {"CREATED"}, {"NOTES"}});
  for (const v1::SnapshotInfo& info : list.snapshots()) {
    const bool readable = info.bytes() != 0;  // A damaged snapshot has only its name.
    std::vector<std::string> notes;
    if (info.name() == list.head()) notes.emplace_back("head");
    if (info.automatic()) notes.emplace_back("automatic");
    if (info.weights_only()) notes.emplace_back("weights only");
    if (!readable) notes.emplace_back("unreadable");
    table.Add({info.name(), readable ? absl::StrCat(info.step()) : "",
               readable ? FormatBytes(info.bytes()) : "",
               readable ? FormatTime(info.created_unix_ms()) : "", absl::StrJoin(notes, ", ")});
  }
  return table.ToString();
}

std::string PlanReport(const Plan& plan) {
  const auto placed = [](std::uint64_t bytes, Tier tier) {
    return bytes == 0 ? "" : FormatBytes(bytes) + (tier == Tier::kDevice ? " on GPU" : " on host");
  };
  Table table({{"SHARD"},
               {"WEIGHTS", kRight},
               {"OPTIMIZER STATE", kRight},
               {"GRADIENT SUMS", kRight},
               {"GPU", kRight},
               {"HOST", kRight}});
  TierBytes total;
  for (int index = 0; const auto& [footprint, tiers] : plan.shards) {
    table.Add({absl::StrCat(index++), placed(footprint.weight_bytes, tiers.weights),
               placed(footprint.state_bytes, tiers.state), placed(footprint.sum_bytes, tiers.sums),
               FormatBytes(tiers.bytes.gpu), FormatBytes(tiers.bytes.host)});
    total.gpu += tiers.bytes.gpu;
    total.host += tiers.bytes.host;
  }
  table.Add({"all", "", "", "", FormatBytes(total.gpu), FormatBytes(total.host)});
  std::string report =
      absl::StrCat(FormatCount(plan.elements), " parameters",
                   plan.tensors > 1 ? absl::StrCat(" in ", plan.tensors, " tensors") : "", ", ",
                   FormatCount(plan.trainable_elements), " trained\n\n", table.ToString());
  if (plan.step) {
    absl::StrAppendFormat(
        &report,
        "\nA step takes about %.1f s, and its arithmetic alone %.1f s.\n"
        "In it a trainer's host receives %s of weights and sends %s of gradients.\n",
        plan.step->seconds, plan.step->compute_seconds, FormatBytes(plan.step->gathered_bytes),
        FormatBytes(plan.step->scattered_bytes));
    if (plan.step->standby_bytes > 0) {
      absl::StrAppend(&report, "A shard's host also sends ", FormatBytes(plan.step->standby_bytes),
                      " to standbys, which take as much memory as the shards.\n");
    }
    if (plan.step->relay_bytes > 0) {
      absl::StrAppend(
          &report, "Each host's relays take ", FormatBytes(plan.step->relay_bytes),
          ".\nWith its standby and relays in host memory, a daemon needs a --memory-limit of ",
          FormatBytes(plan.relaying_limit_bytes), ".\n");
    }
  }
  return report;
}

}  // namespace paramd::cli
