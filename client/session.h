#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <thread>

#include "absl/status/statusor.h"
#include "client/admin.h"
#include "client/recovery.h"
#include "client/waiter.h"
#include "core/mutex.h"
#include "paramd/v1/session.pb.h"

namespace paramd::client {

// The trainer's stream to the coordinator, and the latest view of the job that came down it.
// It sends heartbeats from a thread of its own. Thread-safe.
class Session {
 public:
  Session(const Admin& coordinator, Waiter waiter);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  // Waits for the reply. An error reply is returned as a status.
  absl::StatusOr<v1::CoordinatorMessage> Call(v1::TrainerMessage request);
  void Send(const v1::TrainerMessage& message);

  // Like Call, but returns at once, and the reply's status is all that it brings.
  transport::Completion Ask(v1::TrainerMessage request) { return Start(std::move(request)).done; }

  // Waits for the next Summons. Returns nothing once the session has ended.
  std::optional<v1::CoordinatorMessage::Summons> AwaitSummons();
  // Whether another Summons has come since.
  bool is_summoned() const;

  // Sends a Detach, waits briefly for its reply, and fails every call from now on with `reason`.
  void Detach(bool in_mid_step, const absl::Status& reason);

  // Like Detach, but sends nothing. It is for a session that is no longer usable.
  void Break(const absl::Status& reason);
  // Returns why the session ended, or OK while it lasts.
  absl::Status ended() const;
  // Its stop is requested when the session ends.
  std::stop_token end_token() const { return end_.get_token(); }

  std::uint64_t transfers() const { return transfers_; }

  // These four set what the heartbeats report.
  void CountTransfer() { ++transfers_; }
  void set_in_mid_step(bool value) { in_mid_step_ = value; }
  void CountFetchWhileHolding() {
    ++transfers_;
    computes_while_holding_ = true;
  }
  void EndHolding() { computes_while_holding_ = false; }

  // Returns the latest view, even after the session has ended.
  JobView view() const;

  // Gives `first` the latest view now, and `recovery` each later one before any caller sees it.
  void Inform(Recovery& recovery, const std::function<void(JobView)>& first);

  // Waits for a view under which weights can be used, and whose serial is above `newer_than`.
  absl::StatusOr<JobView> AwaitUsable(std::uint64_t newer_than = 0);

  // Waits while the view is `pausing`, unless this trainer has begun the open attempt already.
  absl::Status BeginAttempt();

  // Replaces UNAVAILABLE with the reason why the session ended, if it ends within a second. The
  // coordinator knows better than a link why a shard went away. Other statuses are unchanged.
  absl::Status Explain(const absl::Status& status);

  const Waiter& waiter() const { return waiter_; }

 private:
  class Wire;

  struct OpenCall {
    transport::Completion done{1};
    std::shared_ptr<v1::CoordinatorMessage> reply = std::make_shared<v1::CoordinatorMessage>();
  };

  OpenCall Start(v1::TrainerMessage request);
  void Receive(v1::CoordinatorMessage message);
  void End(const absl::Status& reason);
  void Listen();
  void Beat();

  const Waiter waiter_;
  std::stop_source end_;
  std::atomic<std::uint64_t> transfers_ = 0;
  std::atomic<bool> in_mid_step_ = false;
  std::atomic<bool> computes_while_holding_ = false;

  mutable Mutex mutex_;
  CondVar changed_;
  CondVar pulse_changed_;
  CondVar summoned_;
  std::optional<v1::CoordinatorMessage::Summons> summons_ ABSL_GUARDED_BY(mutex_);
  // The heartbeat interval, or 0 until the trainer is attached.
  std::chrono::milliseconds pulse_ ABSL_GUARDED_BY(mutex_){0};
  JobView view_ ABSL_GUARDED_BY(mutex_) = std::make_shared<v1::JobView>();
  Recovery* recovery_ ABSL_GUARDED_BY(mutex_) = nullptr;
  absl::Status ended_ ABSL_GUARDED_BY(mutex_);
  std::optional<std::uint64_t> begun_attempt_ ABSL_GUARDED_BY(mutex_);
  std::uint64_t last_id_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<std::uint64_t, OpenCall> calls_ ABSL_GUARDED_BY(mutex_);

  std::unique_ptr<Wire> wire_;
  std::thread reader_;
  std::thread heart_;
  std::jthread watch_;
};

}  // namespace paramd::client
