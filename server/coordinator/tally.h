#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>

#include "paramd/v1/admin.pb.h"
#include "server/coordinator/settings.h"

namespace paramd::server {

// What a job has done, and where its time went. Times are the cluster's uptime.
class Tally {
 public:
  void CountStep(const v1::StepOutcome& outcome);
  void CountVoid() { totals_.set_void_attempts(totals_.void_attempts() + 1); }
  void CountSnapshot(Seconds duration);
  void CountFailedSnapshot() { totals_.set_failed_snapshots(totals_.failed_snapshots() + 1); }

  // Counts the time from `now` on towards `phase`.
  void Enter(const char* phase, Seconds now);

  // Says whether any trainer is at work. A step's time leaves out what came before they last began.
  void SetTraining(bool is_training, Seconds now);
  Seconds StepSoFar(Seconds now) const { return now - step_began_.value_or(now); }

  // `status` must have its step and its trainers already.
  void Describe(Seconds now, v1::JobStatus& status) const;

 private:
  void DescribePace(v1::JobStatus& status) const;

  v1::JobTotals totals_;
  std::optional<Seconds> step_began_;
  std::deque<v1::StepOutcome> latest_steps_;
  std::optional<Seconds> snapshot_duration_;
  std::map<std::string, Seconds> past_phases_;
  std::string phase_;
  Seconds phase_began_{};
};

}  // namespace paramd::server
