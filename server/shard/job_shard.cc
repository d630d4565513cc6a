#include "server/shard/job_shard.h"

#include <algorithm>
#include <array>
#include <limits>
#include <map>

#include "core/dtype.h"
#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"
#include "server/shard/update.h"

namespace paramd::server {
namespace {

// The update runs in batches of about this size, so that a gather waits only for its own batch.
constexpr std::uint64_t kUpdateBatchElements = 16 * kChunkElements;

absl::Status Early() { return {transport::kEarly, "the shard has not reached this stamp yet"}; }

absl::Status Abandoned() { return absl::CancelledError("the snapshot was abandoned"); }

v1::Part StoredPart(v1::Part part) { return part == v1::WEIGHT ? v1::MASTER : part; }

}  // namespace

JobShard::JobShard(std::shared_ptr<Device> device, JobMemory memory, CopyLog log,
                   v1::CopyProgress progress, OpenSource open_source)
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
      versions_(memory_.pieces().size()) {
  if (holding().sealed()) sealed_ = PiecesOf(progress_.sealed_tensors());
  // An update that was broken off is finished first, in case that is what kills the daemon.
  if (!holding().updating()) progress_.clear_failed_takeovers();
  log_.Note(progress_);
  log_.HandToKeeper(memory_.lasting_fds());
}

absl::Status JobShard::CheckJob(const v1::Stamp& stamp) const {
  if (suspended_) return Unavailable("this shard no longer serves the job");
  if (stamp.job_id() != stamp_.job_id() || stamp.epoch().number() != stamp_.epoch().number() ||
      stamp.epoch().id() != stamp_.epoch().id()) {
    return Aborted("the request is for another job or epoch");
  }
  return absl::OkStatus();
}

absl::StatusOr<transport::Readable> JobShard::Gather(const v1::FrameHeader& request) {
  const std::uint64_t version = request.stamp().version();
  const v1::Part part = request.gather().part();
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(CheckJob(request.stamp()));
  if (version > stamp_.version() || (version == stamp_.version() && writable_)) return Early();
  if (part == v1::GRADIENT && !(sealed_ && request.stamp().attempt() == stamp_.attempt())) {
    return Aborted("attempt ", request.stamp().attempt(), " is not sealed");
  }
  transport::Readable readable{.settled = settled_};
  for (const v1::Range& range : request.ranges()) {
    ASSIGN_OR_RETURN(const Extent extent, memory_.Locate(range, part));
    const PieceVersion& piece = versions_[extent.piece];
    if (version < std::max(piece.changed_at, written_at_)) {
      return Aborted(Quoted(memory_.TensorAt(extent.piece).name()), " has changed since version ",
                     version);
    }
    readable.ranges.push_back({memory_.Array(extent, part), memory_.owner()});
    readable.ready.push_back(piece.updated);
  }
  return readable;
}

absl::StatusOr<std::vector<Extent>> JobShard::LocateChunks(const v1::FrameHeader& request) const {
  std::vector<Extent> chunks;
  for (const v1::Range& range : request.ranges()) {
    ASSIGN_OR_RETURN(const Extent chunk, memory_.Locate(range, v1::WEIGHT));
    const v1::TensorSpec& tensor = memory_.TensorAt(chunk.piece);
    if (!tensor.trainable()) {
      return InvalidArgument(Quoted(tensor.name()), " is frozen, and takes no gradient");
    }
    const std::uint64_t rest = memory_.Whole(chunk.piece).count - chunk.begin;
    if (chunk.begin % kChunkElements != 0 || rest == 0 ||
        chunk.count != std::min(kChunkElements, rest)) {
      return InvalidArgument(range.count(), " elements from offset ", range.offset(), " of ",
                             Quoted(tensor.name()), " are not one whole chunk");
    }
    chunks.push_back(chunk);
  }
  return chunks;
}

absl::StatusOr<Event> JobShard::Scatter(const v1::FrameHeader& request, const Buffer& payload) {
  const std::optional<kernels::FloatType> type = FloatTypeOf(request.dtype());
  if (!type) return InvalidArgument("a gradient cannot be ", DTypeName(request.dtype()));
  if (is_standby_) return InvalidArgument("a standby takes no gradients");
  const v1::FrameHeader::Scatter& scatter = request.scatter();
  if (scatter.slot() >= kMaxSlots) return InvalidArgument("there is no slot ", scatter.slot());
  ASSIGN_OR_RETURN(const std::vector<Extent> chunks, LocateChunks(request));

  const std::uint64_t attempt = request.stamp().attempt();
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(CheckJob(request.stamp()));
  if (attempt > stamp_.attempt()) return Early();
  if (attempt < stamp_.attempt() || sealed_) return Aborted("attempt ", attempt, " is over");
  if (chunks.empty() || !ledger_.Admit(scatter.slot(), scatter.sequence(), chunks.size())) {
    return Event();
  }
  std::vector<kernels::AccumulateSegment> segments;
  std::size_t at = 0;
  for (const Extent& chunk : chunks) {
    auto* const sum = memory_.Array(chunk, v1::GRADIENT).KernelArgument<float>();
    const View gradient = payload.view.Slice(at, chunk.count * SizeOf(*type));
    at += gradient.size();
    segments.push_back({gradient.KernelArgument(), *type, sum, chunk.count, ledger_.Touch(chunk)});
  }
  return backlog_.Take(segments, payload.owner);
}

absl::StatusOr<Event> JobShard::Write(const v1::FrameHeader& request, View payload) {
  const v1::Part part = StoredPart(request.write().part());
  if (part == v1::GRADIENT) return InvalidArgument("gradients are scattered, not written");
  std::vector<Extent> extents;
  for (const v1::Range& range : request.ranges()) {
    ASSIGN_OR_RETURN(extents.emplace_back(), memory_.Locate(range, part));
    RETURN_IF_ERROR(CheckConvertible(memory_.TensorAt(extents.back().piece), request.dtype()));
  }

  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(CheckJob(request.stamp()));
  if (request.stamp().version() > stamp_.version()) return Early();
  if (request.stamp().version() < stamp_.version() || !writable_) {
    return Aborted("no write was granted for version ", request.stamp().version());
  }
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

void JobShard::AwaitChange(const v1::Stamp& stamp, std::chrono::milliseconds longest) {
  const MutexLock lock(mutex_);
  const bool ahead = stamp.attempt() > stamp_.attempt() || stamp.version() > stamp_.version();
  const bool held = writable_ && stamp.version() == stamp_.version();
  if (!suspended_ && (ahead || held)) fence_moved_.WaitFor(mutex_, longest);
}

void JobShard::MoveFence(const v1::Stamp& stamp, bool writable) {
  if (stamp.attempt() != stamp_.attempt()) {
    ledger_ = {};
    backlog_.Drop();
    sealed_.reset();
  }
  stamp_ = stamp;
  writable_ = writable;
  if (writable) written_at_ = stamp.version();
  fence_moved_.NotifyAll();
}

void JobShard::NoteStamp(const v1::Stamp& stamp) {
  v1::ShardMessage::Holding& holding = *progress_.mutable_holding();
  if (stamp.attempt() != holding.stamp().attempt()) {
    holding.set_sealed(false);
    progress_.clear_sealed_tensors();
  }
  *holding.mutable_stamp() = stamp;
  log_.Note(progress_);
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

std::vector<JobShard::SealedPiece> JobShard::PiecesOf(
    const google::protobuf::RepeatedField<TensorId>& tensors) const {
  std::vector<SealedPiece> sealed;
  for (int position = 0; position < tensors.size(); ++position) {
    const std::optional<std::size_t> piece = memory_.FindPiece(tensors[position]);
    if (piece && memory_.TensorAt(*piece).trainable()) sealed.push_back({*piece, position});
  }
  return sealed;
}

absl::StatusOr<double> JobShard::Seal(const v1::Command::Seal& seal) {
  if (std::ranges::adjacent_find(seal.tensors(), std::greater_equal()) != seal.tensors().end()) {
    return InvalidArgument("the tensors to seal are not in ascending order");
  }
  std::vector<SealedPiece> sealed = PiecesOf(seal.tensors());
  std::vector<std::size_t> pieces;
  std::vector<kernels::NormSegment> segments;
  for (const auto [piece, position] : sealed) {
    pieces.push_back(piece);
    const Extent whole = memory_.Whole(piece);
    segments.push_back({memory_.Array(whole, v1::GRADIENT).KernelArgument<float>(), whole.count});
  }
  if (is_standby_) {
    RETURN_IF_ERROR(puller_.Read(seal.source(), holding().stamp(), v1::GRADIENT, pieces));
  }
  Event added;
  {
    const MutexLock lock(mutex_);
    if (!is_standby_) RETURN_IF_ERROR(ledger_.Audit(seal.chunk_counts(), memory_, pieces));
    sealed_ = std::move(sealed);
    added = backlog_.Flush();
  }
  const View workspace = memory_.workspace().Slice(0, device_->SumSquaresWorkspaceBytes(segments));
  double sum_squares = 0;
  stream_->Clear(memory_.marks());
  stream_->SumSquares(std::move(segments), workspace);
  const absl::Status copied = CopyNow(*stream_, View::OfHost(std::span(&sum_squares, 1)),
                                      workspace.Slice(0, sizeof(double)));
  RETURN_IF_ERROR(added.Wait());
  RETURN_IF_ERROR(copied);
  progress_.mutable_holding()->set_sealed(true);
  *progress_.mutable_sealed_tensors() = seal.tensors();
  log_.Note(progress_);
  return sum_squares;
}

absl::Status JobShard::Apply(const v1::Stamp& next, const v1::Command::Apply& apply) {
  RETURN_IF_ERROR(ValidateGroups(memory_.spec(), apply.groups()));
  if (const std::shared_ptr<Capture> capture = CurrentCapture()) capture->Preserve();
  moments_are_zero_ = false;
  Event done;
  {
    const MutexLock lock(mutex_);
    if (!sealed_) return FailedPrecondition("the step is not sealed");
    const std::vector<SealedPiece>& sealed = *sealed_;
    if (!sealed.empty() && sealed.back().position >= apply.tensor_steps_size()) {
      return InvalidArgument("a sealed tensor has no step count");
    }
    std::vector<kernels::UpdateSegment> segments;
    segments.reserve(sealed.size());
    for (const auto [piece, position] : sealed) {
      segments.push_back(PlanUpdate(memory_, piece, apply, apply.tensor_steps(position)));
    }
    const bool was_broken_off = holding().updating();
    if (was_broken_off) progress_.set_failed_takeovers(progress_.failed_takeovers() + 1);
    progress_.mutable_holding()->set_updating(true);
    log_.Note(progress_);
    if (was_broken_off) stream_->UndoTornTiles(segments, memory_.journal());
    for (std::size_t begin = 0, end = 0; begin < sealed.size(); begin = end) {
      std::vector<kernels::UpdateSegment> batch;
      for (std::uint64_t size = 0; end < sealed.size() && size < kUpdateBatchElements; ++end) {
        size += batch.emplace_back(segments[end]).count;
      }
      stream_->Update(std::move(batch), memory_.journal());
      done = stream_->Record();
      for (std::size_t i = begin; i < end; ++i) versions_[sealed[i].piece] = {next.version(), done};
    }
    settled_ = done;
    MoveFence(next, /*writable=*/false);
  }
  // New gradients may overwrite the sums before the next note. They come after the last tile's
  // mark, so a successor that repeats the update reads none of them.
  RETURN_IF_ERROR(done.Wait());
  progress_.mutable_holding()->set_updating(false);
  progress_.clear_failed_takeovers();
  NoteStamp(next);
  return absl::OkStatus();
}

absl::Status JobShard::Fill(const v1::Command::Fill& fill) {
  if (!holding().unfilled()) return absl::OkStatus();
  RETURN_IF_ERROR(Quiesce());
  moments_are_zero_ = false;
  constexpr std::array kParts = {v1::MASTER, v1::FIRST_MOMENT, v1::SECOND_MOMENT};
  std::map<v1::Part, std::vector<std::size_t>> wanted;
  std::size_t end = filled_pieces_;
  for (std::uint64_t bytes = 0;
       end < memory_.pieces().size() && (fill.most_bytes() == 0 || bytes < fill.most_bytes());
       ++end) {
    const int moments =
        memory_.TensorAt(end).trainable() ? MomentCount(memory_.spec().optimizer()) : 0;
    for (const v1::Part part : std::span(kParts).first(1 + moments)) {
      wanted[part].push_back(end);
      bytes += memory_.Array(memory_.Whole(end), part).size();
    }
  }
  for (const auto& [part, pieces] : wanted) {
    RETURN_IF_ERROR(puller_.Read(fill.source(), holding().stamp(), part, pieces));
  }
  RETURN_IF_ERROR(CastMasters(filled_pieces_, end));
  filled_pieces_ = end;
  if (end < memory_.pieces().size()) return absl::OkStatus();
  if (!is_standby_) puller_.HangUp();
  progress_.mutable_holding()->set_unfilled(false);
  log_.Note(progress_);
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

absl::Status JobShard::FinishLoad(bool with_moments) {
  if (with_moments) moments_are_zero_ = false;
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
