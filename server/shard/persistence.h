// A shard's snapshot commands; control.proto has their contracts.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <vector>

#include "paramd/v1/control.pb.h"
#include "server/shard/job_shard.h"

namespace paramd::server {

// What a command that uses the disk needs.
struct DiskAccess {
  std::filesystem::path snapshot_dir;
  // Receives the command's progress now and then. Returning an error ends the command.
  std::function<absl::Status(const v1::ShardMessage::Progress&)> report;
};

// The part of a command that may overlap later commands. It is called once, on any thread.
using Remainder = std::function<absl::Status(v1::ShardMessage::Answer&)>;

// Captures the state that the snapshot will hold. The returned Remainder writes it.
absl::StatusOr<Remainder> BeginSave(JobShard& job, const v1::Command& command,
                                    const DiskAccess& disk, std::shared_ptr<Budget> budget);

absl::Status VerifyShare(const v1::Command& command, const DiskAccess& disk, std::uint32_t shard);

absl::Status Load(JobShard& job, const v1::Command& command, const DiskAccess& disk);

}  // namespace paramd::server
