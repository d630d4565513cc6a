#include "transport/framed_link.h"

#include <algorithm>

#include "core/dtype.h"
#include "core/status.h"

namespace paramd::transport {
namespace {

// One frame's worth of chunks.
struct Batch {
  v1::FrameHeader header;
  std::vector<Buffer> parts;
  std::size_t bytes = 0;
  std::size_t range_bytes = 0;  // What the ranges take in the header.
};

// This leaves room for the ranges' own tags and lengths, and for the rest of a header.
constexpr std::size_t kMaxRangeBytes = kMaxHeaderBytes - (8 * kKiB);

v1::Range MakeRange(TensorId tensor, std::uint64_t offset, std::uint64_t count) {
  v1::Range range;
  range.set_tensor(tensor);
  range.set_offset(offset);
  range.set_count(count);
  return range;
}

// Cuts transfers into chunks, and packs those into frames. A frame has one dtype, which keeps
// every element of its payload aligned.
std::vector<Batch> MakeBatches(const v1::FrameHeader& header,
                               const std::vector<Transfer>& transfers, std::size_t frame_bytes) {
  std::vector<Batch> batches;
  for (const Transfer& transfer : transfers) {
    const StateShare piece =
        transfer.share.value_or(StateShare{transfer.piece->offset, transfer.piece->count});
    const std::uint64_t chunk = transfer.share ? kChunkElements * sizeof(float) : kChunkElements;
    const std::size_t element_bytes = SizeOf(transfer.dtype);
    PARAMD_CHECK(transfer.memory.view.size() == piece.count * element_bytes);
    for (std::uint64_t done = 0; done < piece.count; done += chunk) {
      const std::uint64_t count = std::min(chunk, piece.count - done);
      const std::size_t bytes = count * element_bytes;
      v1::Range range = MakeRange(transfer.piece->tensor, piece.offset + done, count);
      range.set_state_bytes(piece.state_bytes);
      range.mutable_gradients()->insert(transfer.gradients.begin(), transfer.gradients.end());
      const std::size_t range_bytes = range.ByteSizeLong();
      if (batches.empty() || batches.back().bytes + bytes > frame_bytes ||
          batches.back().range_bytes + range_bytes > kMaxRangeBytes ||
          batches.back().header.ranges_size() == kMaxRanges ||
          batches.back().header.dtype() != transfer.dtype) {
        batches.push_back({header});
        batches.back().header.set_dtype(transfer.dtype);
      }
      Batch& batch = batches.back();
      *batch.header.add_ranges() = std::move(range);
      batch.range_bytes += range_bytes;
      batch.parts.push_back(transfer.memory.Slice(done * element_bytes, bytes));
      batch.bytes += bytes;
    }
  }
  return batches;
}

v1::FrameHeader StampedHeader(const v1::Stamp& stamp) {
  v1::FrameHeader header;
  *header.mutable_stamp() = stamp;
  return header;
}

absl::Status CheckPayloadSize(const Frame& reply, std::size_t expected) {
  const std::uint64_t bytes = reply.header.result().payload_bytes();
  if (bytes == expected) return absl::OkStatus();
  return InvalidArgument("the shard sent ", bytes, " bytes for ", expected,
                         ": the dtype asked for is not the one it keeps");
}

}  // namespace

FramedLink::FramedLink(Kind kind, const Device& device, HalfLink up, HalfLink down,
                       const std::string& fallback_reason)
    : up_(std::move(up)), down_(std::move(down)) {
  route_.set_transport(NameOf(kind));
  route_.set_fallback_reason(fallback_reason);
  if (!device.id().is_host()) uploader_.emplace();
}

void FramedLink::Cancel() {
  for (const HalfLink* half : {&up_, &down_}) {
    half->pipe->Cancel();
    half->carrier->Cancel();
  }
}

absl::Status FramedLink::failure() const {
  RETURN_IF_ERROR(up_.pipe->failure());
  return down_.pipe->failure();
}

Completion FramedLink::Gather(const v1::Stamp& stamp, v1::Part part, std::vector<Transfer> into,
                              const Event& ready) {
  v1::FrameHeader header = StampedHeader(stamp);
  header.mutable_gather()->set_part(part);
  Carrier& carrier = *down_.carrier;
  std::vector<Batch> batches = MakeBatches(header, into, carrier.frame_bytes());
  Completion completion(batches.size());
  for (Batch& batch : batches) {
    auto request = [&carrier, header = std::move(batch.header)](std::uint32_t turn) mutable {
      header.set_ring_slot(carrier.RingSlot(turn));
      return Frame{std::move(header)};
    };
    auto receive = [this, &carrier, version = stamp.version(), batch = std::move(batch), ready](
                       Frame& reply, std::uint32_t turn) {
      NoteSettled(version, reply);
      RETURN_IF_ERROR(CheckPayloadSize(reply, batch.bytes));
      RETURN_IF_ERROR(ready.Wait());
      return carrier.Receive(reply, turn, batch.parts);
    };
    down_.pipe->Submit({std::move(request), [receive = std::move(receive), completion](
                                                absl::StatusOr<Frame> reply, std::uint32_t turn) {
                          completion.Finish(reply.ok() ? receive(*reply, turn) : reply.status());
                        }});
  }
  return completion;
}

Completion FramedLink::Confirm(const v1::Stamp& stamp, const std::vector<const Piece*>& pieces) {
  return ConfirmThen(stamp, pieces, [](std::size_t, std::size_t) { return Event(); });
}

Completion FramedLink::ConfirmThen(const v1::Stamp& stamp, const std::vector<const Piece*>& pieces,
                                   const Then& then) {
  Completion completion((pieces.size() + kMaxRanges - 1) / kMaxRanges);
  for (std::size_t begin = 0; begin < pieces.size(); begin += kMaxRanges) {
    const std::size_t end = std::min(begin + kMaxRanges, pieces.size());
    v1::FrameHeader header = StampedHeader(stamp);
    header.mutable_gather()->set_in_place(true);
    for (std::size_t i = begin; i < end; ++i) {
      *header.add_ranges() = MakeRange(pieces[i]->tensor, pieces[i]->offset, pieces[i]->count);
    }
    down_.pipe->Submit(
        {[header = std::move(header)](std::uint32_t) mutable { return Frame{std::move(header)}; },
         [=, this, version = stamp.version()](const absl::StatusOr<Frame>& reply, std::uint32_t) {
           if (reply.ok()) NoteSettled(version, *reply);
           const absl::StatusOr<Event> queued = reply.ok() ? then(begin, end) : reply.status();
           completion.Finish(queued.status(), queued.value_or(Event()));
         }});
  }
  return completion;
}

Completion FramedLink::Scatter(const v1::Stamp& stamp, std::uint32_t slot,
                               std::vector<Transfer> gradients, const Event& ready) {
  v1::FrameHeader header = StampedHeader(stamp);
  header.mutable_scatter()->set_slot(slot);
  return Upload(header, gradients, ready);
}

Completion FramedLink::Write(const v1::Stamp& stamp, v1::Part part, std::vector<Transfer> values,
                             const Event& ready) {
  v1::FrameHeader header = StampedHeader(stamp);
  header.mutable_write()->set_part(part);
  return Upload(header, values, ready);
}

Completion FramedLink::Upload(const v1::FrameHeader& header, const std::vector<Transfer>& transfers,
                              const Event& ready) {
  Carrier& carrier = *up_.carrier;
  std::vector<Batch> batches = MakeBatches(header, transfers, carrier.frame_bytes());
  Completion completion(batches.size());
  std::vector<Exchange> exchanges;
  for (Batch& batch : batches) {
    if (header.has_scatter()) batch.header.mutable_scatter()->set_sequence(next_sequence_++);
    exchanges.push_back(
        {[&carrier, batch = std::move(batch)](std::uint32_t) mutable -> absl::StatusOr<Frame> {
           Frame frame{std::move(batch.header)};
           RETURN_IF_ERROR(carrier.Send(batch.parts, frame));
           return frame;
         },
         [completion](const absl::StatusOr<Frame>& reply, std::uint32_t) {
           completion.Finish(reply.status());
         }});
  }
  auto submit = [this, ready, exchanges = std::move(exchanges)]() mutable {
    const absl::Status status = ready.Wait();
    for (Exchange& exchange : exchanges) {
      if (status.ok()) {
        up_.pipe->Submit(std::move(exchange));
      } else {
        exchange.done(status, 0);
      }
    }
  };
  if (uploader_) {
    uploader_->Post(std::move(submit));
  } else {
    submit();
  }
  return completion;
}

void FramedLink::NoteSettled(std::uint64_t version, const Frame& reply) {
  // Only the download pipe's thread calls this, so the test and the store cannot race.
  if (reply.header.result().settled() && version > settled_version_) settled_version_ = version;
}

}  // namespace paramd::transport
