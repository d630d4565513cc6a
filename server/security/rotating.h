#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "core/mutex.h"
#include "core/status.h"
#include "server/log.h"

namespace paramd::server {

// A secret whose files may be replaced at any time. They are small and rarely needed, so each use
// reads them. While they are invalid, as when a new key has come before its certificate, the last
// good value is used. Thread-safe.
template <typename Secret>
class Rotating {
 public:
  using Read = std::function<absl::StatusOr<Secret>()>;

  // `name` is for the log.
  static absl::StatusOr<std::unique_ptr<Rotating>> Open(std::string name, Read read) {
    ASSIGN_OR_RETURN(Secret first, read());
    return std::unique_ptr<Rotating>(
        new Rotating(std::move(name), std::move(read), std::move(first)));
  }

  Secret Get() {
    const MutexLock lock(mutex_);
    absl::StatusOr<Secret> latest = read_();
    if (std::exchange(reported_, latest.status()) != latest.status() && !latest.ok()) {
      Log({Severity::kWarning,
           absl::StrCat("keeping the old ", name_, ": ", latest.status().message())});
    }
    if (latest.ok()) last_good_ = Clock::now();
    if (latest.ok() && *latest != secret_) {
      secret_ = *std::move(latest);
      Log({Severity::kInfo, "reloaded the " + name_});
    }
    return secret_;
  }

  // Whether the files are bad, and no Get has found them good for `duration`.
  bool IsBadFor(std::chrono::milliseconds duration) {
    const MutexLock lock(mutex_);
    return !reported_.ok() && Clock::now() - last_good_ > duration;
  }

 private:
  using Clock = std::chrono::steady_clock;

  Rotating(std::string name, Read read, Secret first)
      : name_(std::move(name)), read_(std::move(read)), secret_(std::move(first)) {}

  const std::string name_;
  const Read read_;
  Mutex mutex_;
  Secret secret_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point last_good_ ABSL_GUARDED_BY(mutex_) = Clock::now();
  absl::Status reported_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace paramd::server
