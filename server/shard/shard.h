#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>

#include "core/mutex.h"
#include "core/tiers.h"
#include "paramd/v1/control.pb.h"
#include "server/shard/job_shard.h"
#include "server/shard/persistence.h"
#include "server/shard/relays.h"
#include "transport/backend.h"

namespace paramd::server {

// What a shard needs beyond its own memory. Without them, its copies neither outlive the daemon nor
// read from others.
struct Surroundings {
  Keeper* keeper = nullptr;
  OpenSource open_source;
  std::shared_ptr<Device> standby_device;  // The host. Null means the shard's own device.
  OpenLink open_link;
  std::uint64_t relay_bytes = UINT64_MAX;  // The most that relays may take in either tier.
};

// The copies that one daemon holds, within its memory limits. Thread-safe, but the commands of one
// copy must come one at a time.
class Shard final : public transport::ShardBackend {
 public:
  // Snapshots may copy up to `snapshot_bytes`, but only into host memory that jobs and relays leave
  // free.
  Shard(std::uint32_t index, std::shared_ptr<Device> device, TierBytes limit,
        std::uint64_t snapshot_bytes, Surroundings surroundings = {})
      : index_(index),
        device_(std::move(device)),
        limit_(limit),
        snapshot_bytes_(snapshot_bytes),
        surroundings_(std::move(surroundings)) {}

  // Takes over a copy that a predecessor left with the keeper, and suspends it. DATA_LOSS means
  // that the copy is of no use to any daemon.
  absl::Status Adopt(std::uint64_t id, std::vector<UniqueFd> fds);

  absl::StatusOr<std::shared_ptr<transport::JobBackend>> Find(std::uint64_t job_id) override;
  absl::StatusOr<std::shared_ptr<transport::JobBackend>> FindRelay(const v1::Stamp& stamp,
                                                                   std::uint32_t shard) override;
  const std::shared_ptr<Device>& device() const override { return device_; }

  // Start runs the part of a job's command that must precede the next command. Call the result
  // once, to do the rest and get the answer. The result may outlive the shard, and is slow only if
  // EndsInBackground.
  using Finisher = std::function<v1::ShardMessage::Answer()>;
  Finisher Start(const v1::Command& command, const DiskAccess& disk);
  static bool EndsInBackground(const v1::Command& command) {
    return command.has_save() || command.has_verify();
  }

  // These two may be called while a command runs, and release one that waits for the disk.
  void AbandonSave(const v1::Command& command);
  void SuspendAll();

  // Runs a BeginEpoch, but does not persist the epoch. No other command may be running.
  v1::ShardMessage::Answer BeginEpoch(const v1::Command& command);

  std::uint32_t index() const { return index_; }
  const TierBytes& limit() const { return limit_; }
  TierBytes reserved();
  bool holds_copies();

 private:
  struct Entry {
    TierBytes reserved;
    std::shared_ptr<JobShard> job;  // Null while the job is being allocated.
  };

  absl::StatusOr<Remainder> Begin(const v1::Command& command, const DiskAccess& disk);
  absl::Status Run(const v1::Command& command, const DiskAccess& disk,
                   v1::ShardMessage::Answer& answer);
  absl::Status Allocate(const v1::Stamp& stamp, v1::Command::Allocate allocate);
  absl::StatusOr<Tiers> Reserve(std::uint64_t job_id, const v1::Command::Allocate& allocate);
  const std::shared_ptr<Device>& DeviceFor(const v1::Command::Allocate& allocate) const;
  absl::StatusOr<std::shared_ptr<JobShard>> FindJob(std::uint64_t job_id);
  void Drop(std::uint64_t job_id);
  // Counts the annexes too, but not the relays, which give way.
  TierBytes Reserved() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Lets the annexes and the relays have the memory that the copies have not reserved.
  void ShareRest() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::uint32_t index_;
  const std::shared_ptr<Device> device_;
  const TierBytes limit_;
  const std::uint64_t snapshot_bytes_;
  const Surroundings surroundings_;
  const std::shared_ptr<Budget> copy_budget_ = std::make_shared<Budget>();
  const std::shared_ptr<Budget> annex_budget_ =
      std::make_shared<Budget>([this] { relays_.GiveWay(); });
  // The relays leave most of the GPU, which trainers may share.
  Relays relays_{index_,
                 surroundings_.open_link,
                 {.gpu = std::min(limit_.gpu / 4, surroundings_.relay_bytes),
                  .host = surroundings_.relay_bytes},
                 annex_budget_};

  Mutex mutex_;
  std::map<std::uint64_t, Entry> jobs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace paramd::server
