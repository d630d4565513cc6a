// A shard's snapshot commands; control.proto has their contracts.
#pragma once

#include <cstdint>
#include <filesystem>

#include "paramd/v1/control.pb.h"
#include "server/shard/job_shard.h"

namespace paramd::server {

absl::Status Save(JobShard& job, const std::filesystem::path& root, const v1::Command::Save& save,
                  google::protobuf::RepeatedPtrField<v1::SnapshotFile>& files);

absl::Status VerifyShare(const std::filesystem::path& root, const v1::Command::Verify& verify,
                         std::uint32_t shard);

absl::Status Load(JobShard& job, const std::filesystem::path& root, const v1::Command::Load& load);

}  // namespace paramd::server
