#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <type_traits>

#include "client/connection.h"
#include "client/job.h"
#include "core/mutex.h"
#include "core/status.h"

namespace paramd::client {

// Keeps a trainer attached to a job across lost connections and cluster epochs. It reconnects when
// a call finds the connection gone, and tells its Recovery, which works out what was lost.
// Thread-safe.
class Attachment {
 public:
  // Without `wanted`, it takes the job as it is. Otherwise it may create the job from `origin`.
  static absl::StatusOr<std::unique_ptr<Attachment>> Make(JobOptions options,
                                                          const v1::JobSpec* wanted,
                                                          const Origin& origin);

  // Runs `body` on the connection, and again on a new one if an outage breaks it off.
  template <typename Body>
  auto With(const Body& body) -> std::invoke_result_t<Body, Connection&> {
    std::optional<std::invoke_result_t<Body, Connection&>> result;
    RETURN_IF_ERROR(Persist([&](Connection& connection) -> absl::Status {
      if constexpr (requires { result->status(); }) {
        return result.emplace(body(connection)).status();
      } else {
        return result.emplace(body(connection));
      }
    }));
    return *std::move(result);  // NOLINT(bugprone-unchecked-optional-access): `body` has run.
  }

  // `body` runs once. If the hold is lost meanwhile, the calls that it makes fail with ABORTED.
  absl::Status WhileHeld(const std::function<absl::Status()>& body);

  void Close();
  absl::Status Closed() const;  // The error that calls return after Close.

  // The getters return empty values in a forked child, where a lock may be held for ever.
  std::shared_ptr<Connection> connection() const;  // Null once closed. It may be broken.
  JobView view() const;
  Standing standing() const;
  Revisions revisions() const;
  Traffic traffic() const;
  std::vector<v1::Route> routes() const;
  Outages outages() const;

  Recovery& recovery() { return *recovery_; }
  const JobOptions& options() const { return options_; }
  const v1::JobSpec& spec() const { return *spec_.load(); }
  bool trains() const { return trains_; }
  bool created() const { return created_; }

 private:
  using Action = std::function<absl::Status(Connection&)>;

  Attachment(JobOptions options, bool trains);

  absl::StatusOr<std::shared_ptr<Connection>> JoinOrCreate(const Origin& origin);
  absl::Status Persist(const Action& action);
  // Attaches and runs `then`, trying again for as long as the cluster is restarting.
  absl::StatusOr<std::shared_ptr<Connection>> Dial(const Action& then);
  absl::Status Rejoin(const std::shared_ptr<Connection>& broken, const absl::Status& cause);

  JobOptions options_;
  v1::TrainerMessage::Attach request_;
  // Every spec that the job has had, since callers may still refer to an earlier one.
  std::list<v1::JobSpec> specs_;
  std::atomic<const v1::JobSpec*> spec_ = nullptr;
  const bool trains_;
  const std::shared_ptr<Recovery> recovery_;
  bool created_ = false;
  std::atomic<bool> closed_ = false;
  std::timed_mutex rejoining_;

  mutable Mutex mutex_;
  std::shared_ptr<Connection> connection_ ABSL_GUARDED_BY(mutex_);
  // The connection on which each thread holds the job.
  std::map<std::thread::id, std::shared_ptr<Connection>> holds_ ABSL_GUARDED_BY(mutex_);
  Outages outages_ ABSL_GUARDED_BY(mutex_);
  std::vector<v1::Route> routes_ ABSL_GUARDED_BY(mutex_);
  Traffic past_traffic_ ABSL_GUARDED_BY(mutex_);  // The traffic of the earlier connections.
};

}  // namespace paramd::client
