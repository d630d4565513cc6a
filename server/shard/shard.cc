#include "server/shard/shard.h"

#include "core/status.h"
#include "core/text.h"
#include "server/shard/persistence.h"

namespace paramd::server {

absl::StatusOr<std::shared_ptr<transport::HostedJob>> Shard::Find(std::uint64_t job_id) {
  return FindJob(job_id);
}

absl::StatusOr<std::shared_ptr<JobShard>> Shard::FindJob(std::uint64_t job_id) {
  const MutexLock lock(mutex_);
  const auto found = jobs_.find(job_id);
  if (found == jobs_.end() || !found->second.job) {
    return Unavailable("shard ", index_, " does not hold the job");
  }
  return found->second.job;
}

v1::ShardMessage::Answer Shard::Execute(const v1::Command& command,
                                        const std::filesystem::path& snapshot_dir) {
  v1::ShardMessage::Answer answer;
  answer.set_command_id(command.id());
  if (const absl::Status status = Run(command, snapshot_dir, answer); !status.ok()) {
    *answer.mutable_error() = ToProto(Annotate(status, absl::StrCat("shard ", index_)));
  }
  return answer;
}

absl::Status Shard::Run(const v1::Command& command, const std::filesystem::path& snapshot_dir,
                        v1::ShardMessage::Answer& answer) {
  const v1::Stamp& stamp = command.stamp();
  if (command.has_allocate()) return Allocate(stamp, command.allocate());
  if (command.has_verify()) return VerifyShare(snapshot_dir, command.verify(), index_);
  if (command.has_drop()) {
    Drop(stamp.job_id());
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const std::shared_ptr<JobShard> job, FindJob(stamp.job_id()));
  switch (command.kind_case()) {
    case v1::Command::kAdvance:
      job->Advance(stamp, command.advance().writable());
      return absl::OkStatus();
    case v1::Command::kSeal: {
      ASSIGN_OR_RETURN(const double sum_squares, job->Seal(command.seal()));
      answer.set_sum_squares(sum_squares);
      return absl::OkStatus();
    }
    case v1::Command::kApply:
      return job->Apply(stamp, command.apply());
    case v1::Command::kSave:
      return Save(*job, snapshot_dir, command.save(), *answer.mutable_files());
    case v1::Command::kLoad:
      return Load(*job, snapshot_dir, command.load());
    default:
      return InvalidArgument("the command is unknown; do all daemons have the same version?");
  }
}

absl::Status Shard::Allocate(const v1::Stamp& stamp, const v1::Command::Allocate& allocate) {
  const Placement placement(allocate.spec(), allocate.shard_count());
  RETURN_IF_ERROR(Reserve(stamp.job_id(), placement.footprint(index_).total()));
  absl::StatusOr<JobMemory> memory =
      JobMemory::Allocate(*device_, allocate.spec(), placement, index_);
  const MutexLock lock(mutex_);
  if (!memory.ok()) {
    jobs_.erase(stamp.job_id());
    return memory.status();
  }
  jobs_[stamp.job_id()].job = std::make_shared<JobShard>(device_, *std::move(memory), stamp);
  return absl::OkStatus();
}

absl::Status Shard::Reserve(std::uint64_t job_id, std::uint64_t bytes) {
  const MutexLock lock(mutex_);
  std::uint64_t reserved = 0;
  for (const auto& [id, entry] : jobs_) reserved += entry.reserved_bytes;
  if (bytes > limit_bytes_ - reserved) {
    return ResourceExhausted("the job needs ", FormatBytes(bytes), " here, but only ",
                             FormatBytes(limit_bytes_ - reserved), " of the ",
                             FormatBytes(limit_bytes_),
                             " limit is free; add shards, delete a job or raise --memory-limit");
  }
  jobs_[job_id].reserved_bytes = bytes;
  return absl::OkStatus();
}

void Shard::Drop(std::uint64_t job_id) {
  std::shared_ptr<JobShard> job;  // Freed outside the lock.
  {
    const MutexLock lock(mutex_);
    if (auto entry = jobs_.extract(job_id)) job = std::move(entry.mapped().job);
  }
  if (job) job->Close();
}

void Shard::DropAll() {
  std::map<std::uint64_t, Entry> dropped;
  {
    const MutexLock lock(mutex_);
    dropped.swap(jobs_);
  }
  for (const auto& [id, entry] : dropped) entry.job->Close();
}

}  // namespace paramd::server
