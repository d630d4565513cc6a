#include "client/step_clock.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace paramd::client {
namespace {

constexpr std::uint64_t kLapsOfMean = 10;

double SecondsSince(StepClock::Clock::time_point start) {
  return std::chrono::duration<double>(StepClock::Clock::now() - start).count();
}

v1::StepTime Blend(const v1::StepTime& a, const v1::StepTime& b, double share_of_b) {
  const auto blend = [&](double (v1::StepTime::*part)() const) {
    return std::lerp((a.*part)(), (b.*part)(), share_of_b);
  };
  v1::StepTime time;
  time.set_computing(blend(&v1::StepTime::computing));
  time.set_waiting_for_weights(blend(&v1::StepTime::waiting_for_weights));
  time.set_sending_gradients(blend(&v1::StepTime::sending_gradients));
  time.set_waiting_for_others(blend(&v1::StepTime::waiting_for_others));
  time.set_updating(blend(&v1::StepTime::updating));
  return time;
}

}  // namespace

void StepClock::Count(Wait kind, Clock::time_point since) {
  const double seconds = SecondsSince(since);
  const MutexLock lock(mutex_);
  if (!lap_began_) lap_began_ = since;
  switch (kind) {
    case Wait::kWeights:
      return open_.set_waiting_for_weights(open_.waiting_for_weights() + seconds);
    case Wait::kGradients:
      return open_.set_sending_gradients(open_.sending_gradients() + seconds);
    case Wait::kOthers:
      return open_.set_waiting_for_others(open_.waiting_for_others() + seconds);
    case Wait::kUpdate:
      return open_.set_updating(open_.updating() + seconds);
  }
}

void StepClock::ChargeToUpdate(double seconds) {
  const MutexLock lock(mutex_);
  seconds = std::min(seconds, open_.waiting_for_others());
  open_.set_waiting_for_others(open_.waiting_for_others() - seconds);
  open_.set_updating(open_.updating() + seconds);
}

void StepClock::Lap() {
  const MutexLock lock(mutex_);
  if (!lap_began_) return;
  const double waits = open_.waiting_for_weights() + open_.sending_gradients() +
                       open_.waiting_for_others() + open_.updating();
  // The waits of several threads can overlap.
  open_.set_computing(std::max(0.0, SecondsSince(*lap_began_) - waits));
  lap_began_ = Clock::now();
  latest_ = std::exchange(open_, {});
  // The first lap warms everything up, so the second replaces it in the mean.
  const std::uint64_t laps = std::clamp<std::uint64_t>(laps_++, 1, kLapsOfMean);
  mean_ = Blend(mean_, latest_, 1 / static_cast<double>(laps));
}

std::optional<v1::StepTime> StepClock::latest() const {
  const MutexLock lock(mutex_);
  return laps_ > 0 ? std::optional(latest_) : std::nullopt;
}

std::optional<v1::StepTime> StepClock::mean() const {
  const MutexLock lock(mutex_);
  return laps_ > 0 ? std::optional(mean_) : std::nullopt;
}

}  // namespace paramd::client
