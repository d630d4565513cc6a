#include "server/coordinator/tally.h"

#include <algorithm>

namespace paramd::server {
namespace {

constexpr std::size_t kStepsOfPace = 50;

}  // namespace

void Tally::CountStep(const v1::StepOutcome& outcome) {
  totals_.set_steps(totals_.steps() + 1);
  if (outcome.skipped()) totals_.set_skipped_steps(totals_.skipped_steps() + 1);
  if (step_began_) *step_began_ += Seconds(outcome.seconds());
  // The first step warms everything up, so it says little about the pace.
  if (totals_.steps() == 2 || latest_steps_.size() == kStepsOfPace) latest_steps_.pop_front();
  latest_steps_.push_back(outcome);
}

void Tally::SetTraining(bool is_training, Seconds now) {
  step_began_ = is_training ? std::optional(step_began_.value_or(now)) : std::nullopt;
}

void Tally::DescribePace(v1::JobStatus& status) const {
  double seconds = 0;
  double samples = 0;
  double tokens = 0;
  for (const v1::StepOutcome& step : latest_steps_) {
    seconds += step.seconds();
    samples += static_cast<double>(step.samples());
    tokens += static_cast<double>(step.tokens());
  }
  if (seconds <= 0) return;
  status.set_step_seconds(seconds / static_cast<double>(latest_steps_.size()));
  if (samples > 0) status.set_samples_per_second(samples / seconds);
  if (tokens > 0) status.set_tokens_per_second(tokens / seconds);
  if (const std::uint64_t end = latest_steps_.back().final_step();
      end >= status.step() && end > 0) {
    status.set_seconds_left(static_cast<double>(end - status.step()) * status.step_seconds());
  }
}

void Tally::CountSnapshot(Seconds duration) {
  totals_.set_snapshots(totals_.snapshots() + 1);
  snapshot_duration_ = duration;
}

void Tally::Enter(const char* phase, Seconds now) {
  if (phase_ == phase) return;
  if (!phase_.empty()) past_phases_[phase_] += now - phase_began_;
  phase_ = phase;
  phase_began_ = now;
}

void Tally::Describe(Seconds now, v1::JobStatus& status) const {
  const auto trains = [](const v1::TrainerStatus& each) {
    return each.has_rank() || each.elastic();
  };
  if (std::ranges::any_of(status.trainers(), trains)) DescribePace(status);
  if (snapshot_duration_) status.set_snapshot_seconds(snapshot_duration_->count());
  v1::JobTotals& totals = *status.mutable_totals() = totals_;
  std::map<std::string, Seconds> phases = past_phases_;
  if (!phase_.empty()) phases[phase_] += now - phase_began_;
  for (const auto& [phase, time] : phases) {
    v1::JobTotals::PhaseTime& shown = *totals.add_phases();
    shown.set_phase(phase);
    shown.set_seconds(time.count());
  }
}

}  // namespace paramd::server
