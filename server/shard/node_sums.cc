#include "server/shard/node_sums.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "core/dtype.h"
#include "core/status.h"
#include "transport/backend.h"

namespace paramd::server {

NodeSums::NodeSums(const Layout& layout, Buffer memory, Device& device, transport::Link& shard,
                   std::uint32_t sender)
    : layout_(layout),
      memory_(std::move(memory)),
      stream_(device.NewStream()),
      shard_(shard),
      sender_(sender) {
  for (std::size_t index = 0; const Piece& piece : layout.pieces()) {
    first_chunk_.push_back(chunks_.size());
    const std::uint64_t trainable = layout.TensorAt(index).trainable() ? piece.count : 0;
    for (std::uint64_t begin = 0; begin < trainable; begin += kChunkElements) {
      const std::uint64_t count = std::min(kChunkElements, trainable - begin);
      chunks_.push_back(
          {{index, begin, count}, {piece.tensor, piece.shard, piece.offset + begin, count}});
    }
    ++index;
  }
}

NodeSums::Chunk& NodeSums::ChunkAt(const Extent& extent) {
  return chunks_[first_chunk_[extent.piece] + (extent.begin / kChunkElements)];
}

View NodeSums::SumOf(const Chunk& chunk) const {
  return layout_.SumsIn(memory_.view, chunk.extent)
      .Slice(0, chunk.extent.count * SizeOf(chunk.dtype));
}

void NodeSums::Follow(const v1::Stamp& stamp) {
  if (stamp.attempt() <= stamp_.attempt()) return;
  stamp_ = stamp;
  ledger_ = {};
  backlog_.Drop();
  sent_.clear();
  for (Chunk& chunk : chunks_) {
    chunk.seen = 0;
    chunk.unsent.clear();
  }
}

absl::StatusOr<Event> NodeSums::Scatter(const v1::FrameHeader& request, const Buffer& payload) {
  ASSIGN_OR_RETURN(const std::vector<Extent> extents, layout_.LocateChunks(request));
  const std::uint64_t attempt = request.stamp().attempt();
  const MutexLock lock(mutex_);
  if (attempt < stamp_.attempt()) return Aborted("attempt ", attempt, " is over");
  absl::flat_hash_map<const Chunk*, int> mentions;  // A frame may have the same chunk twice.
  for (const Extent& extent : extents) {
    const Chunk& chunk = ChunkAt(extent);
    if (!chunk.sent.Poll()) return absl::Status(transport::kEarly, "a sum is still being sent");
    ++mentions[&chunk];
  }
  Follow(request.stamp());
  if (extents.empty() || !ledger_.Admit(request)) return Event();

  std::vector<kernels::AccumulateSegment> segments;
  std::vector<Chunk*> complete;
  for (std::size_t at = 0; const Extent& extent : extents) {
    const View gradient = payload.view.Slice(at, extent.count * SizeOf(request.dtype()));
    at += gradient.size();
    Chunk& chunk = ChunkAt(extent);
    // A lone gradient keeps its dtype, since float32 would only double its bytes.
    const bool is_lone = chunk.expected == 1 && chunk.seen == 0 && mentions[&chunk] == 1;
    chunk.dtype = is_lone ? request.dtype() : v1::F32;
    if (is_lone) {
      stream_->Copy(SumOf(chunk), gradient);
    } else {
      segments.push_back({gradient.KernelArgument(), KernelType(request.dtype()),
                          SumOf(chunk).KernelArgument<float>(), extent.count,
                          chunk.unsent.empty()});
    }
    ++chunk.unsent[request.scatter().slot()];
    if (++chunk.seen == chunk.expected) complete.push_back(&chunk);
  }
  Event added = backlog_.Take(segments, payload.owner);
  Send(complete);
  return added;
}

void NodeSums::Await(const v1::FrameHeader& request, std::chrono::milliseconds longest) {
  transport::Completion sending;
  {
    const MutexLock lock(mutex_);
    for (const Extent& extent : layout_.LocateChunks(request).value_or(std::vector<Extent>())) {
      if (!ChunkAt(extent).sent.Poll()) sending = ChunkAt(extent).sent;
    }
  }
  static_cast<void>(sending.Poll(longest));
}

void NodeSums::Send(const std::vector<Chunk*>& chunks) {
  if (chunks.empty()) return;
  std::vector<transport::Transfer> sums;
  sums.reserve(chunks.size());
  for (Chunk* chunk : chunks) {
    sums.push_back({.piece = &chunk->piece,
                    .dtype = chunk->dtype,
                    .memory = {SumOf(*chunk), memory_.owner},
                    .gradients = std::exchange(chunk->unsent, {})});
  }
  sent_.push_back(shard_.Scatter(stamp_, sender_, std::move(sums), backlog_.Flush()));
  for (Chunk* chunk : chunks) chunk->sent = sent_.back();
}

std::vector<transport::Completion> NodeSums::Flush(const v1::Stamp& stamp) {
  const MutexLock lock(mutex_);
  Follow(stamp);
  if (stamp.attempt() < stamp_.attempt()) return {};
  std::vector<Chunk*> rest;
  for (Chunk& chunk : chunks_) {
    if (chunk.seen > 0) chunk.expected = chunk.seen;
    if (!chunk.unsent.empty()) rest.push_back(&chunk);
  }
  Send(rest);
  return std::exchange(sent_, {});
}

}  // namespace paramd::server
