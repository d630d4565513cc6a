// Measures where a trainer's time goes.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

#include "core/mutex.h"
#include "paramd/v1/admin.pb.h"

namespace paramd::client {

// Divides each lap, which is a rank's step or an elastic trainer's slot, into the parts of a
// StepTime. Whatever is not counted as a wait is computing. Thread-safe.
class StepClock {
 public:
  using Clock = std::chrono::steady_clock;
  enum class Wait : std::uint8_t { kWeights, kGradients, kOthers, kUpdate };

  // Counts its own lifetime as a wait. Spans must not nest.
  class Span {
   public:
    Span(StepClock& clock, Wait kind) : kind(kind), clock_(clock) {}
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;
    ~Span() { clock_.Count(kind, began_); }

    Wait kind;

   private:
    StepClock& clock_;
    const Clock::time_point began_ = Clock::now();
  };

  // Says that up to `seconds` of this lap's wait for others were really spent on the update.
  void ChargeToUpdate(double seconds);
  // Ends the lap. The first one begins with the first wait.
  void Lap();

  // Both are empty before the first lap has ended. The mean is of about the latest ten.
  std::optional<v1::StepTime> latest() const;
  std::optional<v1::StepTime> mean() const;

 private:
  void Count(Wait kind, Clock::time_point since);

  mutable Mutex mutex_;
  std::optional<Clock::time_point> lap_began_ ABSL_GUARDED_BY(mutex_);
  std::uint64_t laps_ ABSL_GUARDED_BY(mutex_) = 0;
  v1::StepTime open_ ABSL_GUARDED_BY(mutex_);
  v1::StepTime latest_ ABSL_GUARDED_BY(mutex_);
  v1::StepTime mean_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace paramd::client
