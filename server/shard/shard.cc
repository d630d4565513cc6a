#include "server/shard/shard.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "core/limits.h"
#include "core/status.h"

namespace paramd::server {
namespace {

// Memory that has killed this many daemons in a row would go on doing so.
constexpr std::uint32_t kMostFailedTakeovers = 3;

absl::Status CheckIsAmong(std::uint32_t index, std::uint32_t shard_count) {
  if (index < shard_count && shard_count <= kMaxShards) return absl::OkStatus();
  return InvalidArgument("it cannot be one of ", shard_count, " shards");
}

absl::Status ValidateAllocate(const v1::Command::Allocate& allocate) {
  RETURN_IF_ERROR(ValidateSpec(allocate.spec()));
  return CheckIsAmong(allocate.shard(), allocate.shard_count());
}

}  // namespace

absl::StatusOr<std::shared_ptr<transport::JobBackend>> Shard::Find(std::uint64_t job_id) {
  return FindJob(job_id);
}

absl::StatusOr<std::shared_ptr<transport::JobBackend>> Shard::FindRelay(const v1::Stamp& stamp,
                                                                        std::uint32_t shard) {
  ASSIGN_OR_RETURN(const std::shared_ptr<JobShard> own, FindJob(stamp.job_id()));
  return relays_.Find(*own, stamp, shard);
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
    const std::uint64_t used = Reserved().host + relays_.reserved().host;
    copy_budget_->set_limit(std::min(snapshot_bytes_, limit_.host - std::min(limit_.host, used)));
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
  if (command.has_allocate()) RETURN_IF_ERROR(Allocate(stamp, command.allocate()));
  if (command.has_drop()) {
    Drop(stamp.job_id());
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const std::shared_ptr<JobShard> job, FindJob(stamp.job_id()));
  const absl::Cleanup describe = [&] {
    answer.set_unfilled(job->holding().unfilled());
    answer.set_why_not_lasting(std::string(job->log().CheckLasting().message()));
  };
  switch (command.kind_case()) {
    case v1::Command::kAllocate:
      answer.set_gpu_bytes(job->holding().gpu_bytes());
      answer.set_host_bytes(job->holding().host_bytes());
      return absl::OkStatus();
    case v1::Command::kAdvance:
      job->Advance(stamp, command.advance().writable());
      return absl::OkStatus();
    case v1::Command::kReinstate:
      return job->Reinstate(stamp);
    case v1::Command::kFill:
      return job->Fill(command.fill());
    case v1::Command::kRecord:
      job->Record(command.record());
      return absl::OkStatus();
    case v1::Command::kRecall:
      return job->log().Recall(answer);
    case v1::Command::kFlush:
      return relays_.Flush(stamp);
    case v1::Command::kSettle:
      return job->Settle(command.settle());
    case v1::Command::kMeasure:
      return job->Measure(command.measure(), answer);
    case v1::Command::kSeal:
      return job->Seal(command.seal(), answer);
    case v1::Command::kApply:
      return job->Apply(stamp, command.apply());
    case v1::Command::kLoad:
      return Load(*job, command, disk);
    default:
      return InvalidArgument("the command is unknown; do all daemons have the same version?");
  }
}

const std::shared_ptr<Device>& Shard::DeviceFor(const v1::Command::Allocate& allocate) const {
  const std::shared_ptr<Device>& host = surroundings_.standby_device;
  return allocate.standby_of() != 0 && host ? host : device_;
}

absl::Status Shard::Allocate(const v1::Stamp& stamp, v1::Command::Allocate allocate) {
  if (allocate.standby_of() == 0) allocate.set_shard(index_);
  RETURN_IF_ERROR(ValidateAllocate(allocate));
  ASSIGN_OR_RETURN(const Tiers tiers, Reserve(stamp.job_id(), allocate));
  const std::shared_ptr<Device>& device = DeviceFor(allocate);

  v1::CopyProgress progress;
  v1::ShardMessage::Holding& holding = *progress.mutable_holding();
  *holding.mutable_stamp() = stamp;
  holding.set_unfilled(allocate.unfilled());
  holding.set_standby_of(allocate.standby_of());
  holding.set_shard(allocate.shard());
  holding.set_shard_count(allocate.shard_count());
  holding.set_gpu_bytes(tiers.bytes.gpu);
  holding.set_host_bytes(tiers.bytes.host);
  v1::CopyLabel label;
  label.set_layout(CopyLog::kLayout);
  label.set_index(index_);
  label.set_device(device_->id().ToString());
  label.set_weights_on_gpu(tiers.weights == Tier::kDevice);
  label.set_state_on_gpu(tiers.state == Tier::kDevice);
  label.set_sums_on_gpu(tiers.sums == Tier::kDevice);
  *label.mutable_allocate() = std::move(allocate);

  absl::StatusOr<std::unique_ptr<Annex>> annex = Annex::Create(annex_budget_);
  absl::StatusOr<JobMemory> memory =
      annex.ok() ? JobMemory::Allocate(*device, label) : annex.status();
  if (!memory.ok()) {
    Drop(stamp.job_id());
    if (tiers.bytes.gpu == 0 || !absl::IsResourceExhausted(memory.status())) return memory.status();
    return ResourceExhausted(memory.status().message(),
                             "; if others use this GPU too, lower --gpu-memory-limit, so that "
                             "what does not fit is offloaded");
  }
  auto job = std::make_shared<JobShard>(device, *std::move(memory), *std::move(annex),
                                        CopyLog::Begin(surroundings_.keeper, stamp.job_id(), label),
                                        std::move(progress), surroundings_.open_source);
  const MutexLock lock(mutex_);
  jobs_[stamp.job_id()].job = std::move(job);
  return absl::OkStatus();
}

absl::Status Shard::Adopt(std::uint64_t id, std::vector<UniqueFd> fds) {
  CopyLog::Inherited inherited;
  ASSIGN_OR_RETURN(CopyLog log,
                   CopyLog::Adopt(surroundings_.keeper, id, std::move(fds), inherited));
  const v1::CopyLabel& label = inherited.label;
  if (label.index() != index_ || label.device() != device_->id().ToString()) {
    return FailedPrecondition("it had --shard-index ", label.index(), " and --device ",
                              label.device());
  }
  v1::CopyProgress& progress = inherited.progress;
  if (progress.failed_takeovers() >= kMostFailedTakeovers) {
    return DataLoss(kMostFailedTakeovers, " daemons in a row have died while taking it over");
  }
  const std::shared_ptr<Device>& device = DeviceFor(label.allocate());
  if (!ValidateAllocate(label.allocate()).ok()) return DataLoss("its label is damaged");

  if (inherited.arenas.empty()) return DataLoss("its annex is missing");
  UniqueFd annex_fd = std::move(inherited.arenas.back());
  inherited.arenas.pop_back();

  // Only a death counts, and only during work that the memory could be to blame for.
  v1::CopyProgress if_it_dies = progress;
  if_it_dies.set_failed_takeovers(progress.failed_takeovers() + 1);
  log.Note(if_it_dies);
  absl::StatusOr<JobMemory> memory = JobMemory::Adopt(*device, label, std::move(inherited.arenas));
  log.Note(progress);
  RETURN_IF_ERROR(memory.status());
  ASSIGN_OR_RETURN(std::vector<Annex::Place> places, Drafts::PlacesIn(progress, *memory));
  ASSIGN_OR_RETURN(std::unique_ptr<Annex> annex,
                   Annex::Adopt(std::move(annex_fd), std::move(places), annex_budget_));
  const TierBytes reserved{progress.holding().gpu_bytes(), progress.holding().host_bytes()};
  auto job =
      std::make_shared<JobShard>(device, *std::move(memory), std::move(annex), std::move(log),
                                 std::move(progress), surroundings_.open_source);
  job->Suspend();
  const MutexLock lock(mutex_);
  jobs_[id] = {reserved, std::move(job)};
  ShareRest();
  return absl::OkStatus();
}

bool Shard::holds_copies() {
  const MutexLock lock(mutex_);
  return !jobs_.empty();
}

TierBytes Shard::reserved() {
  const MutexLock lock(mutex_);
  const TierBytes own = Reserved();
  const TierBytes relayed = relays_.reserved();
  return {own.gpu + relayed.gpu, own.host + relayed.host};
}

TierBytes Shard::Reserved() const {
  TierBytes reserved{.host = annex_budget_->used()};
  for (const auto& [id, entry] : jobs_) {
    reserved.gpu += entry.reserved.gpu;
    reserved.host += entry.reserved.host;
  }
  return reserved;
}

void Shard::ShareRest() {
  TierBytes free = limit_;
  for (const auto& [id, entry] : jobs_) {
    free.gpu -= std::min(free.gpu, entry.reserved.gpu);
    free.host -= std::min(free.host, entry.reserved.host);
  }
  annex_budget_->set_limit(free.host);
  relays_.SetRoom(free);
}

absl::StatusOr<Tiers> Shard::Reserve(std::uint64_t job_id, const v1::Command::Allocate& allocate) {
  const Footprint footprint =
      Placement(allocate.spec(), allocate.shard_count()).footprint(allocate.shard());
  const TierBytes limit{.gpu = allocate.standby_of() == 0 ? limit_.gpu : 0, .host = limit_.host};
  const MutexLock lock(mutex_);
  if (jobs_.contains(job_id)) return AlreadyExists("it has a copy with that id already");
  ASSIGN_OR_RETURN(const Tiers tiers, ChooseTiers(allocate.spec(), footprint, limit, Reserved()));
  jobs_[job_id].reserved = tiers.bytes;
  ShareRest();
  return tiers;
}

void Shard::Drop(std::uint64_t job_id) {
  std::shared_ptr<JobShard> job;  // The job is freed outside the lock.
  {
    const MutexLock lock(mutex_);
    if (auto entry = jobs_.extract(job_id)) job = std::move(entry.mapped().job);
    ShareRest();
  }
  if (job) job->Suspend();
  relays_.End(job_id);
  if (surroundings_.keeper != nullptr) surroundings_.keeper->Release(job_id);
}

void Shard::SuspendAll() {
  const MutexLock lock(mutex_);
  for (const auto& [id, entry] : jobs_) {
    if (entry.job) entry.job->Suspend();
  }
  relays_.End(std::nullopt);
}

v1::ShardMessage::Answer Shard::BeginEpoch(const v1::Command& command) {
  SuspendAll();
  const auto& addresses = command.begin_epoch().addresses();
  relays_.SetAddresses({addresses.begin(), addresses.end()});
  v1::ShardMessage::Answer answer;
  answer.set_command_id(command.id());
  {
    const MutexLock lock(mutex_);
    for (const auto& [id, entry] : jobs_) *answer.add_holdings() = entry.job->holding();
  }
  if (command.begin_epoch().drop_copies()) {
    for (const auto& holding : answer.holdings()) Drop(holding.stamp().job_id());
    answer.clear_holdings();
  }
  return answer;
}

}  // namespace paramd::server
