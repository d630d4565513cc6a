// The commands that take a copy from its gradients and drafts to its next version.
#include <algorithm>

#include "core/status.h"
#include "server/shard/job_shard.h"
#include "server/shard/update.h"

namespace paramd::server {
namespace {

// The update runs in batches of about this size, so that a gather waits only for its own batch.
constexpr std::uint64_t kUpdateBatchElements = 16 * kChunkElements;

}  // namespace

std::vector<JobShard::SealedPiece> JobShard::PiecesOf(
    const google::protobuf::RepeatedField<TensorId>& tensors) const {
  std::vector<SealedPiece> sealed;
  for (int position = 0; position < tensors.size(); ++position) {
    const std::optional<std::size_t> piece = memory_.FindPiece(tensors[position]);
    if (piece && memory_.TensorAt(*piece).trainable()) sealed.push_back({*piece, position});
  }
  return sealed;
}

absl::StatusOr<std::vector<std::size_t>> JobShard::CloseSums(const v1::Command::Seal& seal) {
  if (std::ranges::adjacent_find(seal.tensors(), std::greater_equal()) != seal.tensors().end()) {
    return InvalidArgument("the tensors to seal are not in ascending order");
  }
  RETURN_IF_ERROR(ValidateEdits(memory_.spec(), seal.edits()));
  std::vector<SealedPiece> sealed = PiecesOf(seal.tensors());
  std::vector<std::size_t> pieces;
  pieces.reserve(sealed.size());
  for (const SealedPiece& each : sealed) pieces.push_back(each.piece);
  if (is_standby_) {
    RETURN_IF_ERROR(puller_.Read(seal.source(), holding().stamp(), v1::GRADIENT, pieces));
  }
  Event added;
  {
    const MutexLock lock(mutex_);
    for (const v1::GradientEdit& edit : seal.edits()) {
      const std::optional<std::size_t> piece = memory_.FindPiece(edit.tensor());
      if (piece && edit.drops()) ledger_.Forget(memory_.Whole(*piece));
    }
    if (!is_standby_) RETURN_IF_ERROR(ledger_.Audit(seal.chunk_counts(), memory_, pieces));
    closed_ = std::move(sealed);
    added = backlog_.Flush();
  }
  RETURN_IF_ERROR(added.Wait());
  return pieces;
}

absl::Status JobShard::ResolveDrafts(const DraftList& listed) {
  if (listed.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(Quiesce());
  const MutexLock lock(mutex_);
  return drafts_.Resolve(listed, Stager(device_.get()));
}

absl::Status JobShard::Settle(const v1::Command::Settle& settle) {
  ASSIGN_OR_RETURN(const std::vector<std::size_t> pieces, CloseSums(settle.sums()));
  if (!settle.reopens()) return ResolveDrafts(settle.sums().drafts());
  RETURN_IF_ERROR(sums_.Edit(pieces, settle.sums().edits()));
  sums_.Forget();
  const MutexLock lock(mutex_);
  closed_.reset();
  return absl::OkStatus();
}

absl::Status JobShard::Measure(const v1::NormQuery& query, v1::ShardMessage::Answer& answer) {
  RETURN_IF_ERROR(ValidateEdits(memory_.spec(), query.of()));
  std::vector<std::size_t> pieces;
  std::vector<int> places;  // In the query.
  {
    const MutexLock lock(mutex_);
    if (!closed_) return FailedPrecondition("the sums are not closed");
    for (int place = 0; place < query.of_size(); ++place) {
      const std::optional<std::size_t> piece = memory_.FindPiece(query.of(place).tensor());
      if (!piece || !std::ranges::binary_search(*closed_, *piece, {}, &SealedPiece::piece))
        continue;
      pieces.push_back(*piece);
      places.push_back(place);
    }
  }
  const kernels::VectorNorm norm{query.order()};
  ASSIGN_OR_RETURN(const std::vector<double> partials, sums_.Measure(pieces, norm, query.of()));
  answer.mutable_partial_norms()->Resize(query.of_size(), norm.OfNothing());
  for (std::size_t i = 0; i < places.size(); ++i) answer.set_partial_norms(places[i], partials[i]);
  return absl::OkStatus();
}

absl::Status JobShard::PullDrafts(const v1::Command::Seal& seal) {
  std::map<v1::Part, std::vector<transport::Transfer>> wanted;
  {
    const MutexLock lock(mutex_);
    ASSIGN_OR_RETURN(const std::vector<Drafts::Array> arrays, drafts_.Expect(seal.drafts()));
    for (const auto& [piece, memory, share] : arrays) {
      const v1::Part part = share ? v1::NEW_STATE : v1::NEW_MASTER;
      wanted[part].push_back(
          {&memory_.pieces()[piece], memory_.DTypeOf(piece, part), memory, share});
    }
  }
  for (const auto& [part, into] : wanted) {
    RETURN_IF_ERROR(puller_.Read(seal.source(), holding().stamp(), part, into));
  }
  return absl::OkStatus();
}

absl::Status JobShard::Seal(const v1::Command::Seal& seal, v1::ShardMessage::Answer& answer) {
  {
    const MutexLock lock(mutex_);
    takes_drafts_ = false;
    drafts_.KeepOnly(seal.drafts());
  }
  if (!seal.drafts_only()) {
    ASSIGN_OR_RETURN(const std::vector<std::size_t> pieces, CloseSums(seal));
    stream_->Clear(memory_.marks());
    RETURN_IF_ERROR(sums_.Seal(pieces, seal.edits(), answer));
  }
  RETURN_IF_ERROR(is_standby_ ? PullDrafts(seal) : ResolveDrafts(seal.drafts()));
  progress_.mutable_holding()->set_sealed(true);
  *progress_.mutable_sealed_tensors() = seal.tensors();
  Note();
  const MutexLock lock(mutex_);
  answer.set_annex_bytes(drafts_.annex().backed_bytes());
  return absl::OkStatus();
}

// The update works in place, so a successor must not copy the new masters again once it has begun.
// The caller's note, which no longer lists them, sees to that.
absl::Status JobShard::PutDraftsInPlace(std::uint64_t version) {
  {
    const MutexLock lock(mutex_);
    if (drafts_.empty()) return absl::OkStatus();
  }
  progress_.mutable_holding()->set_updating(true);
  Note();
  {
    const MutexLock lock(mutex_);
    for (const std::size_t piece : drafts_.ChangedPieces()) versions_[piece] = {version};
    for (const Drafts::Array& master : drafts_.NewMasters()) {
      const Extent whole = memory_.Whole(master.piece);
      stream_->Copy(memory_.Array(whole, v1::MASTER), master.memory.view);
      if (memory_.HasSeparateMaster(master.piece)) {
        stream_->Convert({memory_.CastMasterToWeight(whole)});
      }
    }
  }
  RETURN_IF_ERROR(Quiesce());
  const MutexLock lock(mutex_);
  drafts_.Commit();
  return absl::OkStatus();
}

absl::Status JobShard::Apply(const v1::Stamp& next, const v1::Command::Apply& apply) {
  if (!holding().sealed()) return FailedPrecondition("the step is not sealed");
  std::vector<SealedPiece> sealed;
  if (!apply.drafts_only()) {
    RETURN_IF_ERROR(ValidateGroups(memory_.spec(), apply.groups()));
    const int tensors = progress_.sealed_tensors_size();
    if (apply.tensor_steps_size() < tensors ||
        (!apply.tensor_scales().empty() && apply.tensor_scales_size() < tensors)) {
      return InvalidArgument("a sealed tensor has no step count or scale");
    }
    sealed = PiecesOf(progress_.sealed_tensors());
    std::erase_if(sealed, [&](const SealedPiece& each) {
      return memory_.TensorAt(each.piece).updated_by_trainers();
    });
  }
  std::vector<kernels::UpdateSegment> segments;
  segments.reserve(sealed.size());
  for (const auto [piece, position] : sealed) {
    segments.push_back(PlanUpdate(memory_, piece, apply, position));
  }
  if (const std::shared_ptr<Capture> capture = CurrentCapture()) capture->Preserve();
  moments_are_zero_ = false;
  const bool was_broken_off = holding().updating();
  if (was_broken_off) progress_.set_failed_takeovers(progress_.failed_takeovers() + 1);
  RETURN_IF_ERROR(PutDraftsInPlace(next.version()));
  progress_.mutable_holding()->set_updating(true);
  Note();
  Event done;
  {
    const MutexLock lock(mutex_);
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
    drafts_.annex().Trim();
  }
  // New gradients may overwrite the sums before the next note. They come after the last tile's
  // mark, so a successor that repeats the update reads none of them.
  RETURN_IF_ERROR(done.Wait());
  progress_.mutable_holding()->set_updating(false);
  progress_.clear_failed_takeovers();
  NoteStamp(next);
  return absl::OkStatus();
}

}  // namespace paramd::server
