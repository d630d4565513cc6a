#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "core/mutex.h"
#include "core/tiers.h"
#include "server/shard/budget.h"
#include "server/shard/job_shard.h"
#include "server/shard/relay.h"

namespace paramd::server {

// Connects to another daemon, as a trainer would.
using OpenLink = std::function<absl::StatusOr<std::unique_ptr<transport::Link>>(
    const v1::Command::Source& daemon, transport::Caller caller)>;

// One daemon's relays. They take only memory that nothing else needs, and end when something does.
// Thread-safe.
class Relays {
 public:
  // `index` is this daemon's. The relays never take more than `most`. `annexes` holds the host
  // memory that drafts and states take.
  Relays(std::uint32_t index, OpenLink open, TierBytes most, std::shared_ptr<const Budget> annexes)
      : index_(index), open_(std::move(open)), most_(most), annexes_(std::move(annexes)) {}

  void SetAddresses(std::map<std::uint32_t, std::string> addresses);

  // Returns the relay for another shard of the job of which `own` is this daemon's primary, and
  // starts it if it is not running.
  absl::StatusOr<std::shared_ptr<Relay>> Find(JobShard& own, const v1::Stamp& stamp,
                                              std::uint32_t shard);

  // Runs the command. A relay that fails in it ends.
  absl::Status Flush(const v1::Stamp& stamp);

  // Ends a job's relays, or all. Call it after suspending the copies, so that no new one starts.
  void End(std::optional<std::uint64_t> job_id);

  // Says how much the copies have left of the daemon's limits, and gives way.
  void SetRoom(TierBytes room);
  // Ends relays until the rest fit beside the annexes.
  void GiveWay();
  TierBytes reserved() const;

 private:
  using Key = std::pair<std::uint64_t, std::uint32_t>;  // The job's id, and the shard.

  struct Entry {
    TierBytes bytes;
    std::shared_ptr<Relay> relay;  // Null while it starts.
  };

  struct Failure {
    absl::Status status;
    std::chrono::steady_clock::time_point time;
  };

  // Returns null if the relay is to be started, and fails if that has just been tried in vain.
  absl::StatusOr<std::shared_ptr<Relay>> FindRunning(const Key& key);
  // Leaves `spare_bytes` of host memory free.
  absl::StatusOr<Tiers> Reserve(const Key& key, const Layout& layout, std::uint64_t spare_bytes);
  absl::StatusOr<std::shared_ptr<Relay>> Start(Layout layout, const Tiers& tiers,
                                               const std::shared_ptr<Device>& device,
                                               const v1::Stamp& stamp);
  bool Has(const Key& key) const;
  TierBytes Reserved() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Counts the annexes too.
  TierBytes Used() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::uint32_t index_;
  const OpenLink open_;
  const TierBytes most_;
  const std::shared_ptr<const Budget> annexes_;

  Mutex starting_;  // A node's trainers all ask at once.
  mutable Mutex mutex_;
  std::map<std::uint32_t, std::string> addresses_ ABSL_GUARDED_BY(mutex_);
  TierBytes room_ ABSL_GUARDED_BY(mutex_);
  std::map<Key, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  std::map<std::uint32_t, Failure> failed_dials_ ABSL_GUARDED_BY(mutex_);  // By shard.
};

}  // namespace paramd::server
