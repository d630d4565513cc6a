#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "client/fetcher.h"
#include "client/slot.h"

namespace paramd::client {

// All that exists only while a trainer is attached. It takes arguments that Job has checked, and
// Job has the contracts.
class Connection {
 public:
  Connection(Admin coordinator, const JobOptions& options);

  // Comes first. Fills in `spec`, which must outlive the connection.
  absl::Status Attach(const JobOptions& options, const v1::JobSpec* wanted, v1::JobSpec& spec);
  // Comes next, for the creator.
  absl::Status Create(const Contents& initial);

  absl::StatusOr<v1::StepOutcome> Step(const SlotReport& report);
  absl::Status WhileHeld(const std::function<absl::Status()>& body);
  absl::Status Read(const std::vector<TensorData>& into);
  absl::StatusOr<v1::JobState> ReadState(std::uint32_t rank);
  absl::Status Write(const Contents& contents);

  // Refuses what would queue behind the calling thread's own hold.
  absl::Status CheckNotHolding(const char* action) const;

  bool creator() const { return creator_; }
  Traffic traffic() const;
  const Admin& admin() const { return admin_; }
  Session& session() { return session_; }
  Router& router() { return *router_; }
  Fetcher& fetcher() { return *fetcher_; }
  Slot& slot() { return *slot_; }

 private:
  using Turn = std::unique_lock<std::timed_mutex>;

  // Threads take turns to step, hold and write.
  absl::StatusOr<Turn> AwaitTurn();
  void AnnounceRoutes();
  absl::Status EndWrite(const Contents& contents);
  void Release(bool nothing_written);

  const Admin admin_;
  Session session_;
  std::unique_ptr<Router> router_;
  std::unique_ptr<Fetcher> fetcher_;
  std::unique_ptr<Slot> slot_;
  bool creator_ = false;
  std::timed_mutex turn_;
  std::atomic<std::thread::id> holder_;
  std::atomic<std::uint64_t> read_bytes_ = 0;
};

}  // namespace paramd::client
