#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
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

// A trainer's stay with a job, across lost connections and epochs. It reconnects when a call finds
// the connection gone, and works out what the trainer has lost. Thread-safe.
class Attachment {
 public:
  // Without `wanted`, it takes the job as it is. Otherwise it may create it, from `origin`.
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

  // ABORTED from a rollback on, until TakeRollback has returned that.
  absl::Status rollback() const;
  absl::Status TakeRollback();
  // The same, but OK if repeating the steps makes up for it.
  absl::Status TakeLostWrite();

  void Close();
  absl::Status Closed() const;  // What calls fail with after that.

  // In a forked child a lock may be held for ever, so there these give nothing.
  std::shared_ptr<Connection> connection() const;  // Null once closed. It may be broken.
  JobView view() const;
  std::uint64_t revision() const;
  Traffic traffic() const;
  std::vector<v1::Route> routes() const;
  Outages outages() const;

  const JobOptions& options() const { return options_; }
  const v1::JobSpec& spec() const { return spec_; }
  bool trains() const { return trains_; }
  bool created() const { return created_; }

 private:
  using Attempt = std::function<absl::Status(Connection&)>;

  explicit Attachment(JobOptions options);

  absl::StatusOr<std::shared_ptr<Connection>> JoinOrCreate(const Origin& origin);
  absl::Status Persist(const Attempt& attempt);
  // Attaches and runs `then`, trying again for as long as the cluster is restarting.
  absl::StatusOr<std::shared_ptr<Connection>> Dial(const Attempt& then);
  absl::Status Rejoin(const std::shared_ptr<Connection>& broken, const absl::Status& cause);

  JobOptions options_;
  v1::TrainerMessage::Attach request_;
  v1::JobSpec spec_;
  bool trains_ = false;
  bool created_ = false;
  std::atomic<bool> closed_ = false;
  std::timed_mutex rejoining_;

  mutable Mutex mutex_;
  std::shared_ptr<Connection> connection_ ABSL_GUARDED_BY(mutex_);
  // The connection on which each thread holds the job.
  std::map<std::thread::id, std::shared_ptr<Connection>> holds_ ABSL_GUARDED_BY(mutex_);
  absl::Status rollback_ ABSL_GUARDED_BY(mutex_);
  bool write_is_lost_ ABSL_GUARDED_BY(mutex_) = false;
  Outages outages_ ABSL_GUARDED_BY(mutex_);
  std::vector<v1::Route> routes_ ABSL_GUARDED_BY(mutex_);
  // Of the connections before the present one.
  std::uint64_t past_revisions_ ABSL_GUARDED_BY(mutex_) = 0;
  Traffic past_traffic_ ABSL_GUARDED_BY(mutex_);
  JobView last_view_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace paramd::client
