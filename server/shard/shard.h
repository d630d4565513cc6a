#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>

#include "core/mutex.h"
#include "paramd/v1/control.pb.h"
#include "server/shard/job_shard.h"
#include "transport/host.h"

namespace paramd::server {

// The jobs that one daemon holds, within its memory limits. Thread-safe, but the commands of one
// job must come one at a time.
class Shard final : public transport::Host {
 public:
  Shard(std::uint32_t index, std::shared_ptr<Device> device, TierBytes limit)
      : index_(index), device_(std::move(device)), limit_(limit) {}

  absl::StatusOr<std::shared_ptr<transport::HostedJob>> Find(std::uint64_t job_id) override;
  const std::shared_ptr<Device>& device() const override { return device_; }

  // Runs a command about one job to its end.
  v1::ShardMessage::Answer Execute(const v1::Command& command,
                                   const std::filesystem::path& snapshot_dir);

  // No command may be running.
  void DropAll();

  std::uint32_t index() const { return index_; }
  const TierBytes& limit() const { return limit_; }

 private:
  struct Entry {
    TierBytes reserved;
    std::shared_ptr<JobShard> job;  // Null while it is being allocated.
  };

  absl::Status Run(const v1::Command& command, const std::filesystem::path& snapshot_dir,
                   v1::ShardMessage::Answer& answer);
  absl::Status Allocate(const v1::Stamp& stamp, const v1::Command::Allocate& allocate,
                        v1::ShardMessage::Answer& answer);
  absl::StatusOr<Tiers> Reserve(std::uint64_t job_id, const v1::JobSpec& spec,
                                const Footprint& footprint);
  absl::StatusOr<std::shared_ptr<JobShard>> FindJob(std::uint64_t job_id);
  void Drop(std::uint64_t job_id);

  const std::uint32_t index_;
  const std::shared_ptr<Device> device_;
  const TierBytes limit_;

  Mutex mutex_;
  std::map<std::uint64_t, Entry> jobs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace paramd::server
