#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <thread>
#include <vector>

#include "client/contents.h"
#include "client/fetcher.h"
#include "client/slot.h"

namespace paramd::client {

// Everything that lasts only as long as one session with the coordinator. Job has checked the
// arguments, and job.h has the contracts.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Admin coordinator, std::shared_ptr<Recovery> recovery, const JobOptions& options);

  // Must be the first call. It fills in the job's name and this trainer's label.
  absl::Status Attach(const JobOptions& options, v1::TrainerMessage::Attach attach);
  // The job's creator must call this next.
  absl::Status Create(const Origin& origin);

  absl::StatusOr<v1::StepOutcome> Step(const SlotReport& report);
  absl::StatusOr<std::optional<SlotTicket>> NextSlot(const v1::TrainerMessage::TakeSlot& terms);
  absl::StatusOr<bool> Amend(std::uint64_t step, v1::TrainerMessage::Amend amend);
  absl::Status WhileHeld(const std::function<absl::Status()>& body);
  absl::Status Read(const std::vector<TensorData>& into);
  absl::Status ReadAttempt(const std::vector<TensorData>& into);
  absl::StatusOr<v1::JobState> ReadState(std::uint32_t rank);
  absl::Status Write(const Contents& contents);

  // Call this before an Admin call that names the job. While the session lasts, no other job can
  // have the name.
  absl::Status ConfirmAttached();

  // Whether the calling thread is inside WhileHeld.
  bool is_held_here() const { return holder_ == std::this_thread::get_id(); }
  // Refuses an action that would deadlock behind the calling thread's own hold.
  absl::Status CheckNotHolding(const char* action) const;

  const v1::JobSpec& spec() const { return spec_; }
  bool creator() const { return creator_; }
  bool may_be_leftover() const { return may_be_leftover_; }
  std::uint64_t lasting_id() const { return lasting_id_; }
  Traffic traffic() const;
  const Admin& admin() const { return admin_; }
  Session& session() { return session_; }
  Router& router() { return *router_; }
  Fetcher& fetcher() { return *fetcher_; }
  Slot& slot() { return *slot_; }

 private:
  void AnnounceRoutes();
  absl::Status EndWrite(const Contents& contents, const Inventory& written,
                        std::uint64_t first_step = 0);
  void Release(bool nothing_written);

  const Admin admin_;
  const std::shared_ptr<Recovery> recovery_;
  Session session_;
  v1::JobSpec spec_;
  StepClock clock_;
  std::unique_ptr<Router> router_;
  // A shard whose node has vanished closes no link, so the links end with the session.
  std::optional<std::stop_callback<std::function<void()>>> cancel_links_;
  std::unique_ptr<Fetcher> fetcher_;
  std::unique_ptr<Slot> slot_;
  bool creator_ = false;
  bool may_be_leftover_ = false;
  std::uint64_t lasting_id_ = 0;
  std::uint64_t slot_step_ = 0;  // The step of the latest elastic slot.
  std::timed_mutex turn_;        // Threads take turns to step, hold and write.
  std::atomic<std::thread::id> holder_;
  std::atomic<std::uint64_t> read_bytes_ = 0;
};

}  // namespace paramd::client
