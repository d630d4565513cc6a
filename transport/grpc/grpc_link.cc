#include "transport/grpc/grpc_link.h"

#include <algorithm>

#include "core/dtype.h"
#include "core/status.h"
#include "transport/grpc/channel.h"

namespace paramd::transport {
namespace {

// Gather requests are small, and their payloads wait in the shard's arena, not in any queue.
constexpr std::uint32_t kDownloadWindow = 16;

// One frame's worth of chunks.
struct Batch {
  v1::FrameHeader header;
  std::vector<Buffer> parts;
  std::size_t bytes = 0;
};

void AddRange(v1::FrameHeader& header, TensorId tensor, std::uint64_t offset, std::uint64_t count) {
  v1::Range& range = *header.add_ranges();
  range.set_tensor(tensor);
  range.set_offset(offset);
  range.set_count(count);
}

// Cuts transfers into chunks, and packs those into frames. A frame has one dtype, which keeps
// every element of its payload aligned.
std::vector<Batch> MakeBatches(const v1::FrameHeader& header,
                               const std::vector<Transfer>& transfers) {
  std::vector<Batch> batches;
  for (const Transfer& transfer : transfers) {
    const Piece& piece = *transfer.piece;
    const std::size_t element_bytes = SizeOf(transfer.dtype);
    PARAMD_CHECK(transfer.memory.view.size() == piece.count * element_bytes);
    for (std::uint64_t done = 0; done < piece.count; done += kChunkElements) {
      const std::uint64_t count = std::min(kChunkElements, piece.count - done);
      const std::size_t bytes = count * element_bytes;
      if (batches.empty() || batches.back().bytes + bytes > kMaxPayloadBytes ||
          batches.back().header.ranges_size() == kMaxRanges ||
          batches.back().header.dtype() != transfer.dtype) {
        batches.push_back({header});
        batches.back().header.set_dtype(transfer.dtype);
      }
      Batch& batch = batches.back();
      AddRange(batch.header, piece.tensor, piece.offset + done, count);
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

auto HeaderOnly(v1::FrameHeader header) {
  return [header = std::move(header)](std::uint32_t /*slot*/) { return Frame{header}; };
}

absl::Status Unpack(Payload& payload, const Batch& batch) {
  if (payload.size() != batch.bytes) {
    return InvalidArgument("the shard sent ", payload.size(), " bytes for ", batch.bytes,
                           ": the dtype asked for is not the one it keeps");
  }
  for (const Buffer& part : batch.parts) payload.Take(part.view.HostBytes());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::FrameHeader::Result> Call(Pipe& pipe, const v1::FrameHeader& header,
                                             const Await& await) {
  const Completion completion(1);
  const auto result = std::make_shared<v1::FrameHeader::Result>();
  pipe.Submit({HeaderOnly(header), [completion, result](const absl::StatusOr<Frame>& reply) {
                 if (reply.ok()) *result = reply->header.result();
                 completion.Finish(reply.status());
               }});
  RETURN_IF_ERROR(await(completion));
  return *result;
}

absl::StatusOr<v1::FrameHeader::Result> Open(Pipe& pipe, const v1::Stamp& stamp,
                                             const std::string& transport, const Await& await) {
  v1::FrameHeader header = StampedHeader(stamp);
  header.mutable_open()->set_transport(transport);
  return Call(pipe, header, await);
}

absl::StatusOr<Pipes> OpenPipes(const std::string& address, const v1::Stamp& stamp,
                                const Await& await) {
  ASSIGN_OR_RETURN(const auto channel, NewChannel(address));
  const std::string peer = "the shard at " + address;
  Pipes pipes{std::make_unique<Pipe>(channel, peer, kDownloadWindow),
              std::make_unique<Pipe>(channel, peer, kUploadWindow)};
  RETURN_IF_ERROR(Open(*pipes.down, stamp, "grpc", await).status());
  RETURN_IF_ERROR(Open(*pipes.up, stamp, "grpc", await).status());
  return pipes;
}

void GrpcLink::BorrowAsPayload(const std::vector<Buffer>& parts, std::uint32_t /*slot*/,
                               Frame& frame) {
  for (const Buffer& part : parts) frame.payload.Borrow(part);
}

Completion GrpcLink::Gather(const v1::Stamp& stamp, v1::Part part, std::vector<Transfer> into,
                            const Event& ready) {
  v1::FrameHeader header = StampedHeader(stamp);
  header.mutable_gather()->set_part(part);
  std::vector<Batch> batches = MakeBatches(header, into);
  Completion completion(batches.size());
  for (Batch& batch : batches) {
    auto request = HeaderOnly(std::move(batch.header));
    pipes_.down->Submit(
        {std::move(request), [this, version = stamp.version(), batch = std::move(batch), ready,
                              completion](absl::StatusOr<Frame> reply) {
           if (!reply.ok()) return completion.Finish(reply.status());
           NoteSettled(version, *reply);
           ready.Wait();
           completion.Finish(Unpack(reply->payload, batch));
         }});
  }
  return completion;
}

Completion GrpcLink::Confirm(const v1::Stamp& stamp, const std::vector<const Piece*>& pieces) {
  return ConfirmThen(stamp, pieces, [](std::size_t) {});
}

Completion GrpcLink::ConfirmThen(const v1::Stamp& stamp, const std::vector<const Piece*>& pieces,
                                 const std::function<void(std::size_t)>& then) {
  Completion completion((pieces.size() + kMaxRanges - 1) / kMaxRanges);
  for (std::size_t begin = 0; begin < pieces.size(); begin += kMaxRanges) {
    const std::size_t end = std::min(begin + kMaxRanges, pieces.size());
    v1::FrameHeader header = StampedHeader(stamp);
    header.mutable_gather()->set_in_place(true);
    for (std::size_t i = begin; i < end; ++i) {
      AddRange(header, pieces[i]->tensor, pieces[i]->offset, pieces[i]->count);
    }
    pipes_.down->Submit({HeaderOnly(std::move(header)),
                         [=, this, version = stamp.version()](const absl::StatusOr<Frame>& reply) {
                           if (reply.ok()) {
                             NoteSettled(version, *reply);
                             for (std::size_t i = begin; i < end; ++i) then(i);
                           }
                           completion.Finish(reply.status());
                         }});
  }
  return completion;
}

Completion GrpcLink::Scatter(const v1::Stamp& stamp, std::uint32_t slot,
                             std::vector<Transfer> gradients, const Event& ready) {
  v1::FrameHeader header = StampedHeader(stamp);
  header.mutable_scatter()->set_slot(slot);
  return Upload(header, gradients, ready);
}

Completion GrpcLink::Write(const v1::Stamp& stamp, v1::Part part, std::vector<Transfer> values,
                           const Event& ready) {
  v1::FrameHeader header = StampedHeader(stamp);
  header.mutable_write()->set_part(part);
  return Upload(header, values, ready);
}

Completion GrpcLink::Upload(const v1::FrameHeader& header, const std::vector<Transfer>& transfers,
                            const Event& ready) {
  std::vector<Batch> batches = MakeBatches(header, transfers);
  Completion completion(batches.size());
  for (Batch& batch : batches) {
    if (header.has_scatter()) batch.header.mutable_scatter()->set_sequence(next_sequence_++);
    pipes_.up->Submit(
        {[this, batch = std::move(batch), ready](std::uint32_t slot) mutable {
           ready.Wait();
           Frame frame{std::move(batch.header)};
           pack_(batch.parts, slot, frame);
           return frame;
         },
         [completion](const absl::StatusOr<Frame>& reply) { completion.Finish(reply.status()); }});
  }
  return completion;
}

void GrpcLink::NoteSettled(std::uint64_t version, const Frame& reply) {
  // Only the download pipe's thread gets here.
  if (reply.header.result().settled() && version > settled_version_) settled_version_ = version;
}

}  // namespace paramd::transport
