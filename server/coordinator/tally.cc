#include "server/coordinator/tally.h"

namespace paramd::server {

void Tally::CountStep(bool skipped) {
  totals_.set_steps(totals_.steps() + 1);
  if (skipped) totals_.set_skipped_steps(totals_.skipped_steps() + 1);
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
