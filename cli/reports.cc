#include "cli/reports.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <ctime>
#include <map>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "cli/display/figures.h"
#include "cli/display/glyphs.h"
#include "cli/table.h"
#include "core/text.h"

namespace paramd::cli {
namespace {

constexpr Table::Align kRight = Table::Align::kRight;
constexpr int kReportWidth = 100;

std::string FormatTime(std::int64_t unix_ms) {
  const std::time_t seconds = unix_ms / 1000;
  std::tm local = {};
  std::array<char, 64> text = {};
  if (localtime_r(&seconds, &local) == nullptr) return "";
  return {text.data(), std::strftime(text.data(), text.size(), "%F %T %Z", &local)};
}

std::string FormatNorm(const v1::StepOutcome& outcome) {
  return FormatNumber(outcome.grad_norm()) + (outcome.skipped() ? " (skipped)" : "");
}

std::string FormatLoss(const v1::StepOutcome& outcome) {
  return outcome.has_loss() ? FormatNumber(outcome.loss()) : "";
}

std::string FormatLearningRate(const v1::StepOutcome& outcome) {
  return outcome.has_lr() ? FormatNumber(outcome.lr(), 3) : "";
}

std::string FormatTimeLeft(const v1::JobStatus& job) {
  return job.has_seconds_left() ? FormatSeconds(std::ceil(job.seconds_left())) : "";
}

// Puts an empty line between those parts that are not empty.
std::string Paragraphs(std::vector<std::string> parts) {
  std::erase(parts, "");
  return absl::StrJoin(parts, "\n");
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

std::string FormatRank(const v1::TrainerStatus& trainer, const v1::JobStatus& job) {
  if (trainer.has_rank()) return absl::StrCat(trainer.rank(), " of ", job.world_size());
  return trainer.elastic() ? "elastic" : "";
}

std::string TrainersTable(const v1::ClusterStatus& cluster) {
  Table table({{"TRAINER"}, {"JOB"}, {"RANK"}, {"LAST SLOT", kRight}, {"TRANSPORT"}, {"FALLBACK"}});
  for (const v1::JobStatus& job : cluster.jobs()) {
    for (const v1::TrainerStatus& trainer : job.trainers()) {
      table.Add({trainer.label(), job.name(), FormatRank(trainer, job),
                 trainer.has_slot_seconds() ? FormatSeconds(trainer.slot_seconds()) : "",
                 FormatTransports(trainer), Fallbacks(trainer)});
    }
  }
  return table.ToString();
}

// One process may train several jobs, so each job has a table of its own.
std::string StepTimesReport(const v1::JobStatus& job) {
  std::vector<Table::Column> columns = {{"TRAINER"}, {"STEP TIME", kRight}};
  for (const char* part : StepShares::kNames) {
    columns.push_back({absl::AsciiStrToUpper(part), kRight});
  }
  Table table(std::move(columns));
  std::map<std::string, std::vector<std::string>> labels_by_advice;
  for (const v1::TrainerStatus& trainer : job.trainers()) {
    if (!trainer.has_time()) continue;
    const StepShares time(trainer.time());
    std::vector<std::string> cells = {trainer.label(), FormatSeconds(time.seconds)};
    for (const double share : time.shares) cells.push_back(FormatShare(share));
    table.Add(std::move(cells));
    if (!trainer.advice().empty()) labels_by_advice[trainer.advice()].push_back(trainer.label());
  }
  std::string report = table.ToString();
  if (report.empty()) return "";
  for (const auto& [advice, labels] : labels_by_advice) {
    const std::string others =
        labels.size() > 1 ? absl::StrCat(" and ", labels.size() - 1, " more") : "";
    const std::string text = absl::StrCat("Advice for ", labels[0], others, ": ", advice);
    absl::StrAppend(&report, absl::StrJoin(Wrap(Printable(text), kReportWidth - 2), "\n  "), "\n");
  }
  return absl::StrCat("Where a step of job ", Quoted(job.name()), " goes:\n", report);
}

std::string SizesTable(const v1::ClusterStatus& cluster) {
  Table table({{"JOB"},
               {"PHASE"},
               {"STEP", kRight},
               {"PARAMS", kRight},
               {"TRAINABLE", kRight},
               {"MEMORY", kRight},
               {"TRAINERS", kRight},
               {"HEAD"}});
  for (const v1::JobStatus& job : cluster.jobs()) {
    table.Add({job.name(), job.phase(), FormatStep(job), FormatCount(job.elements()),
               FormatCount(job.trainable_elements()), FormatJobMemory(job),
               absl::StrCat(job.trainers_size()), job.head()});
  }
  return table.ToString();
}

std::string TrainingTable(const v1::ClusterStatus& cluster) {
  Table table({{"JOB"},
               {"LOSS", kRight},
               {"GRAD NORM", kRight},
               {"LR", kRight},
               {"STEP TIME", kRight},
               {"THROUGHPUT", kRight},
               {"LEFT", kRight}});
  for (const v1::JobStatus& job : cluster.jobs()) {
    if (!job.has_last()) continue;
    std::string throughput;
    if (job.has_tokens_per_second()) {
      throughput = FormatRate(job.tokens_per_second()) + " tokens/s";
    } else if (job.has_samples_per_second()) {
      throughput = FormatRate(job.samples_per_second()) + " samples/s";
    }
    table.Add({job.name(), FormatLoss(job.last()), FormatNorm(job.last()),
               FormatLearningRate(job.last()),
               job.has_step_seconds() ? FormatSeconds(job.step_seconds()) : "", throughput,
               FormatTimeLeft(job)});
  }
  return table.ToString();
}

std::string JobNotes(const v1::ClusterStatus& cluster) {
  std::string notes;
  for (const v1::JobStatus& job : cluster.jobs()) {
    const auto note = [&](const char* opening, const std::string& text) {
      if (text.empty()) return;
      absl::StrAppend(&notes, Printable(job.name()), ": ", opening, Printable(text), "\n");
    };
    note("its script is ", job.script());
    note("its output goes to ", job.output_dir());
    note("", job.detail());
    if (job.survives() != v1::SURVIVAL_UNKNOWN || job.detail().empty()) {
      note("", FormatSurvival(job));
    }
    note("the latest snapshot failed: ", job.snapshot_error());
  }
  return notes;
}

}  // namespace

std::string ReportEach(const std::vector<client::Sighting>& sightings,
                       std::string (*report)(const v1::ClusterStatus&)) {
  std::vector<std::string> parts;
  for (const auto& [cluster, status] : sightings) {
    std::string& part = parts.emplace_back();
    if (sightings.size() > 1 || !cluster.run.empty()) part = "== " + Describe(cluster) + "\n";
    part +=
        status.ok() ? report(*status) : Printable(std::string(status.status().message())) + "\n";
  }
  return Paragraphs(std::move(parts));
}

std::string StatusReport(const v1::ClusterStatus& cluster) {
  std::vector<std::string> parts = {
      absl::StrCat("paramd ", Printable(cluster.version()), ", epoch ", cluster.epoch(), ", ",
                   cluster.ready() ? "ready" : "not ready", "\nSnapshots are in ",
                   Printable(cluster.snapshot_dir()), "\n"),
      ShardsTable(cluster), JobsReport(cluster), TrainersTable(cluster)};
  for (const v1::JobStatus& job : cluster.jobs()) parts.push_back(StepTimesReport(job));
  return Paragraphs(std::move(parts));
}

std::string JobsReport(const v1::ClusterStatus& cluster) {
  if (cluster.jobs().empty()) return "No jobs.\n";
  return Paragraphs({SizesTable(cluster), TrainingTable(cluster), JobNotes(cluster)});
}

std::string HistoryReport(const v1::History& history, const v1::JobStatus& job) {
  if (history.steps().empty()) return "No steps.\n";
  Table table({{"STEP", kRight},
               {"LOSS", kRight},
               {"GRAD NORM", kRight},
               {"LR", kRight},
               {"TIME", kRight},
               {"SAMPLES/S", kRight},
               {"TOKENS/S", kRight},
               {"ITEMS", kRight}});
  for (const v1::StepOutcome& outcome : history.steps()) {
    const double seconds = outcome.seconds();
    const auto rate = [&](std::uint64_t count) {
      return count > 0 && seconds > 0 ? FormatRate(static_cast<double>(count) / seconds) : "";
    };
    table.Add({absl::StrCat(outcome.step()), FormatLoss(outcome), FormatNorm(outcome),
               FormatLearningRate(outcome), seconds > 0 ? FormatSeconds(seconds) : "",
               rate(outcome.samples()), rate(outcome.tokens()), absl::StrCat(outcome.items())});
  }
  if (!job.has_seconds_left()) return table.ToString();
  return absl::StrCat(table.ToString(), "\nIt is at step ", FormatStep(job), ", with about ",
                      FormatTimeLeft(job), " left.\n");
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
