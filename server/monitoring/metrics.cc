#include "server/monitoring/metrics.h"

#include <algorithm>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/time/clock.h"

namespace paramd::server {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;

// Gathers samples into their families. A name that ends in "_total" is a counter's.
class Page {
 public:
  template <typename Number>
  void Add(const std::string& name, const char* help, Labels labels, Number value) {
    const std::string full_name = "paramd_" + name;
    auto family = std::ranges::find(families_, full_name, &prometheus::MetricFamily::name);
    if (family == families_.end()) {
      using enum prometheus::MetricType;
      family =
          families_.insert(family, {full_name, help, name.ends_with("_total") ? Counter : Gauge});
    }
    prometheus::ClientMetric& sample = family->metric.emplace_back();
    sample.label = std::move(labels);
    sample.counter.value = sample.gauge.value = static_cast<double>(value);
  }

  std::vector<prometheus::MetricFamily> Take() { return std::move(families_); }

 private:
  std::vector<prometheus::MetricFamily> families_;
};

// The samples of one job. The label is "job_name", since Prometheus reserves "job" for the scrape.
struct JobPage {
  Page& page;
  const std::string& job;

  template <typename Number>
  void Add(const std::string& name, const char* help, Number value, Labels labels = {}) const {
    labels.insert(labels.begin(), {"job_name", job});
    page.Add("job_" + name, help, std::move(labels), value);
  }
};

void AddSteps(const JobPage& page, const v1::JobStatus& job) {
  const v1::JobTotals& totals = job.totals();
  page.Add("step", "Finished steps of the job; a restore may lower it", job.step());
  page.Add("steps_total", "Steps finished, skipped ones too", totals.steps());
  page.Add("skipped_steps_total", "Steps whose gradient was not finite", totals.skipped_steps());
  page.Add("void_attempts_total", "Attempts at a step that were undone", totals.void_attempts());
  if (job.has_last()) {
    page.Add("grad_norm", "Of the last step, before clipping", job.last().grad_norm());
  }
  for (const v1::JobTotals::PhaseTime& time : totals.phases()) {
    page.Add("phase_seconds_total", "Where the job's time went", time.seconds(),
             {{"phase", time.phase()}});
  }
  page.Add("step_wait_seconds", "Since the open step's first finished rank or leased slot",
           job.step_wait_seconds());
}

void AddTrainers(const JobPage& page, const v1::JobStatus& job) {
  page.Add("trainers", "Attached trainers", job.trainers_size());
  const auto slowest =
      std::ranges::max_element(job.trainers(), {}, &v1::TrainerStatus::slot_seconds);
  if (slowest == job.trainers().end() || !slowest->has_slot_seconds()) return;
  page.Add("slowest_trainer_seconds", "The longest of the trainers' latest slots",
           slowest->slot_seconds(), {{"trainer", slowest->label()}});
}

void AddSnapshots(const JobPage& page, const v1::JobStatus& job) {
  page.Add("snapshots_total", "Snapshots made durable", job.totals().snapshots());
  page.Add("failed_snapshots_total", "Snapshots that failed", job.totals().failed_snapshots());
  page.Add("snapshot_interval_seconds", "Between automatic snapshots; 0 means never",
           job.snapshot_every_seconds());
  if (job.has_snapshot_seconds()) {
    page.Add("snapshot_duration_seconds", "From the latest snapshot's cut until it was durable",
             job.snapshot_seconds());
  }
  const v1::SnapshotInfo& head = job.head_info();
  if (head.created_unix_ms() == 0) return;  // There is no head, or its manifest is unreadable.
  page.Add("snapshot_age_seconds", "Since the head snapshot was cut",
           absl::ToDoubleSeconds(absl::Now() - absl::FromUnixMillis(head.created_unix_ms())));
  page.Add("unsaved_steps", "Steps that losing every copy of a shard would cost",
           job.step() - std::min(job.step(), head.step()));
}

void AddSurvival(const JobPage& page, const v1::JobStatus& job) {
  if (!job.why_not_more().empty()) {
    page.Add("survival_limit_info", "Why the job would survive no more; always 1", 1,
             {{"reason", job.why_not_more()}});
  }
  if (job.survives() == v1::SURVIVAL_UNKNOWN) return;
  for (const v1::Survival fault : {v1::CONNECTION, v1::DAEMON, v1::NODE, v1::CLUSTER}) {
    page.Add("survives", "1 if losing this would cost no committed step", job.survives() >= fault,
             {{"fault", absl::AsciiStrToLower(v1::Survival_Name(fault))}});
  }
}

void AddJob(const JobPage& page, const v1::JobStatus& job) {
  page.Add("usable", "0 if the job is offline or damaged",
           job.phase() != "offline" && job.phase() != "damaged");
  const char* const memory = "Reserved for the job, over all shards";
  page.Add("memory_bytes", memory, job.reserved_bytes() - job.gpu_reserved_bytes(),
           {{"tier", "host"}});
  page.Add("memory_bytes", memory, job.gpu_reserved_bytes(), {{"tier", "gpu"}});
  AddSteps(page, job);
  AddTrainers(page, job);
  AddSnapshots(page, job);
  AddSurvival(page, job);
}

void AddCluster(Page& page, const v1::ClusterStatus& cluster) {
  int shards = 0;
  int up = 0;
  for (const v1::ShardStatus& shard : cluster.shards()) {
    if (shard.spare()) continue;
    ++shards;
    if (shard.up()) ++up;
    page.Add("memory_standby_bytes", "Reserved on a shard for standbys of others",
             {{"shard", std::to_string(shard.index())}}, shard.standby_bytes());
  }
  page.Add("epoch", "Grows when a shard is lost or restarted, and with a resize", {},
           cluster.epoch());
  page.Add("shards", "The cluster's size", {}, shards);
  page.Add("shards_up", "Those of them that have joined", {}, up);
  page.Add("nodes", "The nodes that they lie on", {}, cluster.nodes());
  for (const v1::JobStatus& job : cluster.jobs()) AddJob({page, job.name()}, job);
}

void AddByTier(Page& page, const char* name, const char* help, const TierBytes& bytes) {
  page.Add(name, help, {{"tier", "host"}}, bytes.host);
  page.Add(name, help, {{"tier", "gpu"}}, bytes.gpu);
}

void AddTraffic(Page& page, transport::TrafficMeter& meter) {
  for (const char* name : transport::kKindNames) {
    const transport::TrafficMeter::Bytes& bytes = meter[transport::ParseKind(name).value()];
    const auto add = [&](const char* direction, std::uint64_t value) {
      page.Add("transport_bytes_total", "Tensor bytes that this shard moved",
               {{"transport", name}, {"direction", direction}}, value);
    };
    add("received", bytes.received);
    add("sent", bytes.sent);
  }
}

}  // namespace

std::vector<prometheus::MetricFamily> ToMetrics(const Readings& readings) {
  Page page;
  page.Add("build_info", "Always 1",
           {{"version", PARAMD_VERSION}, {"shard", std::to_string(readings.shard)}}, 1);
  page.Add("ready", "1 if the cluster is whole and its jobs are restored", {}, readings.ready);
  AddByTier(page, "memory_reserved_bytes", "Reserved for jobs on this shard", readings.reserved);
  AddByTier(page, "memory_limit_bytes", "What jobs may reserve on this shard", readings.limit);
  AddTraffic(page, *readings.meter);
  page.Add("refused_calls_total", "Calls that their token did not allow", {},
           readings.refused_calls);
  if (readings.certificate_expiry) {
    page.Add("certificate_expiry_timestamp_seconds", "When this shard's certificate expires", {},
             *readings.certificate_expiry);
  }
  if (readings.grace_period) {
    page.Add("grace_period_seconds", "How long a supervisor lets a stop take", {},
             readings.grace_period->count());
  }
  if (readings.cluster) AddCluster(page, *readings.cluster);
  return page.Take();
}

}  // namespace paramd::server
