#include "server/shard/job_shard.h"

#include <algorithm>
#include <limits>
#include <map>

#include "core/dtype.h"
#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::server {
namespace {

absl::Status Early() { return {transport::kEarly, "the shard has not reached this stamp yet"}; }

absl::Status Abandoned() { return absl::CancelledError("the snapshot was abandoned"); }

v1::Part StoredPart(v1::Part part) { return part == v1::WEIGHT ? v1::MASTER : part; }

}  // namespace

JobShard::JobShard(std::shared_ptr<Device> device, JobMemory memory, std::unique_ptr<Annex> annex,
                   CopyLog log, v1::CopyProgress progress, OpenSource open_source)
    : device_(std::move(device)),
      memory_(std::move(memory)),
      stream_(device_->NewStream()),
      is_standby_(progress.holding().standby_of() != 0),
      log_(std::move(log)),
      progress_(std::move(progress)),
      puller_(std::move(open_source), device_, memory_, [this] { return IsSuspended(); }),
      moments_are_zero_(holding().stamp().version() == 0 && !holding().unfilled()),
      stamp_(holding().stamp()),
      written_at_(stamp_.version()),
      drafts_(memory_, std::move(annex), progress_),
      versions_(memory_.pieces().size()) {
  if (holding().sealed()) closed_ = PiecesOf(progress_.sealed_tensors());
  // An update that was broken off is finished first, in case that is what kills the daemon.
  if (!holding().updating()) progress_.clear_failed_takeovers();
  log_.Note(progress_);
  absl::StatusOr<std::vector<int>> fds = memory_.lasting_fds();
  if (fds.ok()) fds->push_back(drafts_.annex().fd());
  log_.HandToKeeper(fds);
}

absl::Status JobShard::CheckJob(const v1::Stamp& stamp) const {
  if (suspended_) return Unavailable("this shard no longer serves the job");
  return CheckSameJob(stamp, stamp_);
}

absl::Status JobShard::CheckServes(const v1::Stamp& stamp) {
  const MutexLock lock(mutex_);
  return CheckJob(stamp);
}

absl::StatusOr<transport::Readable> JobShard::Gather(const v1::FrameHeader& request) {
  const std::uint64_t version = request.stamp().version();
  const v1::Part part = request.gather().part();
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(CheckJob(request.stamp()));
  if (version > stamp_.version() || (version == stamp_.version() && writable_)) return Early();
  const bool is_open = request.stamp().attempt() == stamp_.attempt();
  if (IsDraft(part) ? !is_open : part == v1::GRADIENT && !(is_open && closed_)) {
    return Aborted("attempt ", request.stamp().attempt(), " cannot be read");
  }
  transport::Readable readable{.settled = settled_};
  for (const v1::Range& range : request.ranges()) {
    ASSIGN_OR_RETURN(const Extent extent, memory_.Locate(range, part));
    const PieceVersion& piece = versions_[extent.piece];
    if (version < std::max(piece.changed_at, written_at_)) {
      return Aborted(Quoted(memory_.TensorAt(extent.piece).name()), " has changed since version ",
                     version);
    }
    if (IsState(part) || IsDraft(part)) {
      ASSIGN_OR_RETURN(readable.ranges.emplace_back(), drafts_.Read(range, part));
    } else {
      readable.ranges.push_back({memory_.Array(extent, part), memory_.owner()});
    }
    readable.ready.push_back(piece.updated);
  }
  return readable;
}

absl::StatusOr<Event> JobShard::Scatter(const v1::FrameHeader& request, const Buffer& payload) {
  if (is_standby_) return InvalidArgument("a standby takes no gradients");
  ASSIGN_OR_RETURN(const std::vector<Extent> chunks, memory_.LocateChunks(request));
  const kernels::FloatType type = KernelType(request.dtype());

  const std::uint64_t attempt = request.stamp().attempt();
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(CheckJob(request.stamp()));
  if (attempt > stamp_.attempt()) return Early();
  if (attempt < stamp_.attempt() || closed_) return Aborted("attempt ", attempt, " is over");
  if (chunks.empty() || !ledger_.Admit(request)) return Event();
  std::vector<kernels::AccumulateSegment> segments;
  std::size_t at = 0;
  for (const Extent& chunk : chunks) {
    auto* const sum = memory_.Array(chunk, v1::GRADIENT).KernelArgument<float>();
    const View gradient = payload.view.Slice(at, chunk.count * SizeOf(type));
    at += gradient.size();
    segments.push_back({gradient.KernelArgument(), type, sum, chunk.count, ledger_.Touch(chunk)});
  }
  return backlog_.Take(segments, payload.owner);
}

absl::Status JobShard::CheckMayWrite(const v1::FrameHeader& request) const {
  const v1::Stamp& stamp = request.stamp();
  RETURN_IF_ERROR(CheckJob(stamp));
  if (stamp.version() > stamp_.version()) return Early();
  if (!IsDraft(request.write().part())) {
    if (stamp.version() == stamp_.version() && writable_) return absl::OkStatus();
    return Aborted("no write was granted for version ", stamp.version());
  }
  if (is_standby_) return InvalidArgument("a standby takes no drafts");
  if (stamp.attempt() > stamp_.attempt()) return Early();
  const bool is_open = stamp.attempt() == stamp_.attempt() && stamp.version() == stamp_.version();
  if (is_open && takes_drafts_ && !writable_) return absl::OkStatus();
  return Aborted("attempt ", stamp.attempt(), " is over");
}

// The bytes are taken under the lock, so none can land in a place that has been given to another.
absl::StatusOr<Event> JobShard::WriteToAnnex(const v1::FrameHeader& request, View payload) {
  const v1::Part part = request.write().part();
  for (const v1::Range& range : request.ranges()) {
    ASSIGN_OR_RETURN(const Extent extent, memory_.Locate(range, part));
    if (memory_.DTypeOf(extent.piece, part) != request.dtype()) {
      return InvalidArgument("that part of ", Quoted(memory_.TensorAt(extent.piece).name()),
                             " is not ", DTypeName(request.dtype()));
    }
  }
  std::vector<std::byte> from_gpu(payload.on_host() ? 0 : payload.size());
  if (!payload.on_host()) {
    const View copy = View::OfHost(std::span(from_gpu));
    RETURN_IF_ERROR(CopyNow(*stream_, copy, std::exchange(payload, copy)));
  }
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(CheckMayWrite(request));
  if (part == v1::STATE) moments_are_zero_ = false;
  for (std::size_t at = 0; const v1::Range& range : request.ranges()) {
    const View values = payload.Slice(at, range.count() * SizeOf(request.dtype()));
    RETURN_IF_ERROR(drafts_.Write(range, part, values.HostBytes()));
    at += values.size();
  }
  return Event();
}

absl::StatusOr<Event> JobShard::Write(const v1::FrameHeader& request, View payload) {
  const v1::Part part = StoredPart(request.write().part());
  if (part == v1::GRADIENT) return InvalidArgument("gradients are scattered, not written");
  if (IsState(part) || IsDraft(part)) return WriteToAnnex(request, payload);
  std::vector<Extent> extents;
  for (const v1::Range& range : request.ranges()) {
    ASSIGN_OR_RETURN(extents.emplace_back(), memory_.Locate(range, part));
    RETURN_IF_ERROR(CheckConvertible(memory_.TensorAt(extents.back().piece), request.dtype()));
  }

  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(CheckMayWrite(request));
  if (part != v1::MASTER) moments_are_zero_ = false;
  std::size_t at = 0;
  for (const Extent& extent : extents) {
    const View from = payload.Slice(at, extent.count * SizeOf(request.dtype()));
    at += from.size();
    const View to = memory_.Array(extent, part);
    const v1::DType stored = memory_.DTypeOf(extent.piece, part);
    if (stored == request.dtype()) {
      stream_->Copy(to, from);
    } else {
      stream_->Convert({{from.KernelArgument(), KernelType(request.dtype()), to.KernelArgument(),
                         KernelType(stored), extent.count}});
    }
    if (part == v1::MASTER && memory_.HasSeparateMaster(extent.piece)) {
      stream_->Convert({memory_.CastMasterToWeight(extent)});
    }
  }
  return stream_->Record();
}

void JobShard::AwaitChange(const v1::FrameHeader& request, std::chrono::milliseconds longest) {
  const v1::Stamp& stamp = request.stamp();
  const MutexLock lock(mutex_);
  const bool ahead = stamp.attempt() > stamp_.attempt() || stamp.version() > stamp_.version();
  const bool held = writable_ && stamp.version() == stamp_.version();
  if (!suspended_ && (ahead || held)) fence_moved_.WaitFor(mutex_, longest);
}

void JobShard::MoveFence(const v1::Stamp& stamp, bool writable) {
  if (stamp.attempt() != stamp_.attempt()) {
    ledger_ = {};
    backlog_.Drop();
    closed_.reset();
    sums_.Forget();
    drafts_.Drop();
  }
  takes_drafts_ = true;
  stamp_ = stamp;
  writable_ = writable;
  if (writable) written_at_ = stamp.version();
  fence_moved_.NotifyAll();
}

void JobShard::Note() {
  {
    const MutexLock lock(mutex_);
    drafts_.Describe(progress_, holding().sealed());
  }
  log_.Note(progress_);
}

void JobShard::NoteStamp(const v1::Stamp& stamp) {
  v1::ShardMessage::Holding& holding = *progress_.mutable_holding();
  if (stamp.attempt() != holding.stamp().attempt() ||
      stamp.version() != holding.stamp().version()) {
    holding.set_sealed(false);
    progress_.clear_sealed_tensors();
  }
  *holding.mutable_stamp() = stamp;
  Note();
}

void JobShard::Advance(const v1::Stamp& stamp, bool writable) {
  if (is_standby_ && stamp.version() != holding().stamp().version()) {
    progress_.mutable_holding()->set_unfilled(true);
    filled_pieces_ = 0;
  }
  NoteStamp(stamp);
  const MutexLock lock(mutex_);
  MoveFence(stamp, writable);
}

absl::Status JobShard::Fill(const v1::Command::Fill& fill) {
  if (!holding().unfilled()) return absl::OkStatus();
  RETURN_IF_ERROR(Quiesce());
  moments_are_zero_ = false;
  std::map<v1::Part, std::vector<std::size_t>> wanted;
  std::vector<transport::Transfer> states;
  std::size_t end = filled_pieces_;
  for (std::uint64_t bytes = 0;
       end < memory_.pieces().size() && (fill.most_bytes() == 0 || bytes < fill.most_bytes());
       ++end) {
    for (const v1::Part part : memory_.SavedParts(end)) {
      wanted[part].push_back(end);
      bytes += memory_.Array(memory_.Whole(end), part).size();
    }
    const Piece& piece = memory_.pieces()[end];
    const MutexLock lock(mutex_);
    ASSIGN_OR_RETURN(const Drafts::Array state,
                     drafts_.ResizeState(end, StateBytesOf(fill.state_bytes(), piece.tensor)));
    if (state.memory.view.size() > 0) states.push_back({&piece, v1::U8, state.memory, state.share});
    bytes += state.memory.view.size();
  }
  RETURN_IF_ERROR(puller_.Read(fill.source(), holding().stamp(), v1::STATE, states));
  for (const auto& [part, pieces] : wanted) {
    RETURN_IF_ERROR(puller_.Read(fill.source(), holding().stamp(), part, pieces));
  }
  RETURN_IF_ERROR(CastMasters(filled_pieces_, end));
  filled_pieces_ = end;
  if (end < memory_.pieces().size()) return absl::OkStatus();
  if (!is_standby_) puller_.HangUp();
  progress_.mutable_holding()->set_unfilled(false);
  Note();
  return absl::OkStatus();
}

// A kill between the two writes leaves a newer record than the serial says, which does no harm.
void JobShard::Record(const v1::Command::Record& record) {
  log_.Record(record);
  progress_.mutable_holding()->set_record_serial(log_.is_current() ? record.serial() : 0);
  log_.Note(progress_);
}

void JobShard::Suspend() {
  AbandonSave(std::numeric_limits<std::uint64_t>::max());
  const MutexLock lock(mutex_);
  suspended_ = true;
  fence_moved_.NotifyAll();
}

bool JobShard::IsSuspended() {
  const MutexLock lock(mutex_);
  return suspended_;
}

absl::Status JobShard::Reinstate(const v1::Stamp& stamp) {
  if (holding().updating() || holding().stamp().version() != stamp.version()) {
    return DataLoss("it is at version ", holding().stamp().version(), ", not ", stamp.version());
  }
  NoteStamp(stamp);
  const MutexLock lock(mutex_);
  suspended_ = false;
  abandoned_save_ = 0;
  MoveFence(stamp, /*writable=*/false);
  return absl::OkStatus();
}

std::shared_ptr<Capture> JobShard::CurrentCapture() {
  const MutexLock lock(mutex_);
  return capture_.lock();
}

absl::Status JobShard::BeginSave(std::uint64_t id, const std::shared_ptr<Capture>& capture) {
  RETURN_IF_ERROR(Quiesce());
  const MutexLock lock(mutex_);
  if (id <= abandoned_save_) return Abandoned();
  if (!capture_.expired()) {
    return DeadlineExceeded("the disk has still not answered a write of an earlier snapshot");
  }
  capture_ = capture;
  return absl::OkStatus();
}

void JobShard::AbandonSave(std::uint64_t id) {
  const MutexLock lock(mutex_);
  abandoned_save_ = std::max(abandoned_save_, id);
  if (const std::shared_ptr<Capture> capture = capture_.lock()) capture->End(Abandoned());
}

absl::Status JobShard::Quiesce() { return stream_->Record().Wait(); }

std::vector<Drafts::Array> JobShard::States() {
  const MutexLock lock(mutex_);
  return drafts_.States();
}

absl::StatusOr<std::vector<Drafts::Array>> JobShard::ResizeStates(
    absl::Span<const std::uint64_t> sizes) {
  const MutexLock lock(mutex_);
  for (std::size_t piece = 0; piece < memory_.pieces().size(); ++piece) {
    const std::uint64_t bytes = StateBytesOf(sizes, memory_.pieces()[piece].tensor);
    RETURN_IF_ERROR(drafts_.ResizeState(piece, bytes).status());
  }
  return drafts_.States();
}

absl::Status JobShard::FinishLoad(bool with_moments, std::span<const View> unsaved,
                                  std::span<const std::size_t> thawed) {
  if (with_moments) moments_are_zero_ = false;
  for (const View& moment : unsaved) stream_->Clear(moment);
  for (const std::size_t piece : thawed) {
    stream_->Convert({memory_.CastWeightToMaster(memory_.Whole(piece))});
  }
  return CastMasters(0, memory_.pieces().size());
}

absl::Status JobShard::CastMasters(std::size_t begin, std::size_t end) {
  std::vector<kernels::ConvertSegment> segments;
  for (std::size_t piece = begin; piece < end; ++piece) {
    if (memory_.HasSeparateMaster(piece)) {
      segments.push_back(memory_.CastMasterToWeight(memory_.Whole(piece)));
    }
  }
  stream_->Convert(std::move(segments));
  return Quiesce();
}

}  // namespace paramd::server
