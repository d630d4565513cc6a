#include "server/shard/shard.h"

#include <algorithm>

#include "core/limits.h"
#include "core/status.h"

namespace paramd::server {
namespace {

absl::Status CheckIsAmong(std::uint32_t index, std::uint32_t shard_count) {
  if (index < shard_count && shard_count <= kMaxShards) return absl::OkStatus();
  return InvalidArgument("it cannot be one of ", shard_count, " shards");
}

}  // namespace

absl::StatusOr<std::shared_ptr<transport::JobBackend>> Shard::Find(std::uint64_t job_id) {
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

Shard::Finisher Shard::Start(const v1::Command& command, const DiskAccess& disk) {
  v1::ShardMessage::Answer answer;
  answer.set_command_id(command.id());
  absl::Status status;
  Remainder remainder;
  if (!EndsInBackground(command)) {
    status = Run(command, disk, answer);
  } else if (absl::StatusOr<Remainder> begun = Begin(command, disk); begun.ok()) {
    remainder = *std::move(begun);
  } else {
    status = begun.status();
  }
  return [index = index_, answer, status, remainder]() mutable {
    if (remainder) status = remainder(answer);
    if (!status.ok()) {
      *answer.mutable_error() = ToProto(Annotate(status, absl::StrCat("shard ", index)));
    }
    return answer;
  };
}

absl::StatusOr<Remainder> Shard::Begin(const v1::Command& command, const DiskAccess& disk) {
  if (command.has_verify()) {
    RETURN_IF_ERROR(CheckIsAmong(index_, command.verify().shard_count()));
    return [command, disk, index = index_](v1::ShardMessage::Answer& /*answer*/) {
      return VerifyShare(command, disk, index);
    };
  }
  ASSIGN_OR_RETURN(const std::shared_ptr<JobShard> job, FindJob(command.stamp().job_id()));
  {
    const MutexLock lock(mutex_);
    copy_budget_->set_limit(std::min(snapshot_bytes_, limit_.host - Reserved().host));
  }
  return BeginSave(*job, command, disk, copy_budget_);
}

void Shard::AbandonSave(const v1::Command& command) {
  const absl::StatusOr<std::shared_ptr<JobShard>> job = FindJob(command.stamp().job_id());
  if (job.ok()) (*job)->AbandonSave(command.abandon_save().command_id());
}

absl::Status Shard::Run(const v1::Command& command, const DiskAccess& disk,
                        v1::ShardMessage::Answer& answer) {
  const v1::Stamp& stamp = command.stamp();
  if (command.has_allocate()) return Allocate(stamp, command.allocate(), answer);
  if (command.has_drop()) {
    Drop(stamp.job_id());
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const std::shared_ptr<JobShard> job, FindJob(stamp.job_id()));
  switch (command.kind_case()) {
    case v1::Command::kAdvance:
      job->Advance(stamp, command.advance().writable());
      return absl::OkStatus();
    case v1::Command::kReinstate:
      job->Reinstate(stamp);
      return absl::OkStatus();
    case v1::Command::kSeal: {
      ASSIGN_OR_RETURN(const double sum_squares, job->Seal(command.seal()));
      answer.set_sum_squares(sum_squares);
      return absl::OkStatus();
    }
    case v1::Command::kApply:
      return job->Apply(stamp, command.apply());
    case v1::Command::kLoad:
      return Load(*job, command, disk);
    default:
      return InvalidArgument("the command is unknown; do all daemons have the same version?");
  }
}

absl::Status Shard::Allocate(const v1::Stamp& stamp, const v1::Command::Allocate& allocate,
                             v1::ShardMessage::Answer& answer) {
  RETURN_IF_ERROR(ValidateSpec(allocate.spec()));
  RETURN_IF_ERROR(CheckIsAmong(index_, allocate.shard_count()));
  const Placement placement(allocate.spec(), allocate.shard_count());
  ASSIGN_OR_RETURN(const Tiers tiers,
                   Reserve(stamp.job_id(), allocate.spec(), placement.footprint(index_)));
  absl::StatusOr<JobMemory> memory =
      JobMemory::Allocate(*device_, allocate.spec(), placement, index_, tiers);
  const MutexLock lock(mutex_);
  if (!memory.ok()) {
    jobs_.erase(stamp.job_id());
    if (tiers.bytes.gpu == 0 || !absl::IsResourceExhausted(memory.status())) return memory.status();
    return ResourceExhausted(memory.status().message(),
                             "; if others use this GPU too, lower --gpu-memory-limit, so that "
                             "what does not fit is offloaded");
  }
  jobs_[stamp.job_id()].job = std::make_shared<JobShard>(device_, *std::move(memory), stamp);
  answer.set_gpu_bytes(tiers.bytes.gpu);
  answer.set_host_bytes(tiers.bytes.host);
  return absl::OkStatus();
}

TierBytes Shard::reserved() {
  const MutexLock lock(mutex_);
  return Reserved();
}

TierBytes Shard::Reserved() const {
  TierBytes reserved;
  for (const auto& [id, entry] : jobs_) {
    reserved.gpu += entry.reserved.gpu;
    reserved.host += entry.reserved.host;
  }
  return reserved;
}

absl::StatusOr<Tiers> Shard::Reserve(std::uint64_t job_id, const v1::JobSpec& spec,
                                     const Footprint& footprint) {
  const MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(const Tiers tiers, ChooseTiers(spec, footprint, limit_, Reserved()));
  jobs_[job_id].reserved = tiers.bytes;
  return tiers;
}

void Shard::Drop(std::uint64_t job_id) {
  std::shared_ptr<JobShard> job;  // The job is freed outside the lock.
  {
    const MutexLock lock(mutex_);
    if (auto entry = jobs_.extract(job_id)) job = std::move(entry.mapped().job);
  }
  if (job) job->Suspend();
}

void Shard::SuspendAll() {
  const MutexLock lock(mutex_);
  for (const auto& [id, entry] : jobs_) {
    if (entry.job) entry.job->Suspend();
  }
}

v1::ShardMessage::Answer Shard::BeginEpoch(const v1::Command& command) {
  SuspendAll();
  v1::ShardMessage::Answer answer;
  answer.set_command_id(command.id());
  std::map<std::uint64_t, Entry> dropped;  // The jobs are freed outside the lock.
  const MutexLock lock(mutex_);
  dropped.swap(jobs_);
  for (const std::uint64_t job_id : command.begin_epoch().kept_job_ids()) {
    if (auto kept = dropped.extract(job_id)) {
      *answer.add_holdings() = kept.mapped().job->holding();
      jobs_.insert(std::move(kept));
    }
  }
  return answer;
}

}  // namespace paramd::server
