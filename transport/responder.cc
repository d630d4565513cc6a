#include "transport/responder.h"

#include "core/dtype.h"
#include "core/status.h"
#include "core/text.h"
#include "transport/packing.h"

namespace paramd::transport {
namespace {

absl::Status PayloadTooLarge(const Port& port) {
  return InvalidArgument("a frame carries at most ", FormatBytes(port.frame_bytes()));
}

absl::StatusOr<std::size_t> PayloadBytes(const v1::FrameHeader& header, const Port& port) {
  const std::size_t element_bytes = SizeOf(header.dtype());
  if (element_bytes == 0) return InvalidArgument("the payload has no known dtype");
  std::size_t bytes = 0;
  for (const v1::Range& range : header.ranges()) {
    if (range.count() > (port.frame_bytes() - bytes) / element_bytes) return PayloadTooLarge(port);
    bytes += range.count() * element_bytes;
  }
  return bytes;
}

template <typename Call>
auto WhenNotEarly(JobBackend& job, const v1::FrameHeader& header, const Port::Gone& gone,
                  const Call& call) -> decltype(call()) {
  while (true) {
    auto result = call();
    if (result.status().code() != kEarly || gone()) return result;
    job.AwaitChange(header, std::chrono::milliseconds(200));
  }
}

}  // namespace

Frame Responder::Answer(absl::StatusOr<Frame> request) {
  Frame reply;
  reply.header.mutable_result();
  absl::Status status = request.ok() ? Handle(*request, reply) : request.status();
  if (request.ok() && port_ && (request->header.has_scatter() || request->header.has_write())) {
    status.Update(FreeOldestSlot());
  }
  if (!status.ok()) {
    reply = {};
    *reply.header.mutable_result()->mutable_error() = ToProto(status);
  }
  return reply;
}

absl::Status Responder::FreeOldestSlot() {
  // A refused frame has had its turn in the ring too.
  deferred_.push_back(std::exchange(consumed_, {}));
  if (deferred_.size() <= port_->deferred_uploads()) return absl::OkStatus();
  const Event oldest = deferred_.front();
  deferred_.pop_front();
  return oldest.Wait();
}

absl::Status Responder::Handle(Frame& request, Frame& reply) {
  const v1::FrameHeader& header = request.header;
  if (!may_write_ && (header.has_scatter() || header.has_write())) {
    return PermissionDenied("a read-only token cannot send tensors");
  }
  // A descriptor of a GPU's memory can be mapped writable, as can any by the daemon's own user.
  const std::string& transport = header.open().transport();
  if (!may_write_ && (transport == NameOf(Kind::kShm) || transport == NameOf(Kind::kCudaIpc))) {
    return PermissionDenied("a read-only token cannot map the shard's memory");
  }
  if (!may_write_ && header.open().has_relayed_shard()) {
    return PermissionDenied("a read-only token cannot use a relay");
  }
  if (header.has_open()) return Open(header, *reply.header.mutable_result());
  if (!port_) return FailedPrecondition("the stream's first frame must be an Open");
  if (header.has_accept()) return port_->Accept(gone_);
  if (header.has_move()) return port_->Move(header, gone_);
  if (header.ranges_size() > kMaxRanges) {
    return InvalidArgument("a frame has at most ", kMaxRanges, " ranges");
  }
  ASSIGN_OR_RETURN(const std::shared_ptr<JobBackend> job, FindJob());
  if (header.has_gather()) return Gather(*job, request, reply);
  if (header.has_scatter() || header.has_write()) return Upload(*job, request);
  return InvalidArgument("the frame makes no request");
}

absl::Status Responder::Open(const v1::FrameHeader& header, v1::FrameHeader::Result& result) {
  const v1::FrameHeader::Open& open = header.open();
  ASSIGN_OR_RETURN(const std::shared_ptr<JobBackend> job,
                   open.has_relayed_shard()
                       ? backend_.FindRelay(header.stamp(), open.relayed_shard())
                       : backend_.Find(header.stamp().job_id()));
  ASSIGN_OR_RETURN(port_, ports_.Open(open, *job, result));
  job_id_ = header.stamp().job_id();
  relay_.reset();
  if (open.has_relayed_shard()) relay_ = job;
  on_end_.emplace(job->end_token(), hang_up_);
  return absl::OkStatus();
}

// The job is looked up for each frame, so that an idle stream does not keep a dropped job's memory.
absl::StatusOr<std::shared_ptr<JobBackend>> Responder::FindJob() const {
  if (!relay_) return backend_.Find(job_id_);
  std::shared_ptr<JobBackend> relay = relay_->lock();
  if (!relay) return Unavailable("the relay has ended");
  return relay;
}

absl::Status Responder::Gather(JobBackend& job, const Frame& request, Frame& reply) {
  const v1::FrameHeader& header = request.header;
  ASSIGN_OR_RETURN(const Readable readable,
                   WhenNotEarly(job, header, gone_, [&] { return job.Gather(header); }));
  for (const Event& event : readable.ready) RETURN_IF_ERROR(event.Wait());
  v1::FrameHeader::Result& result = *reply.header.mutable_result();
  result.set_settled(readable.settled && readable.settled->Reached());
  if (header.gather().in_place()) return absl::OkStatus();
  result.set_payload_bytes(TotalBytes(readable.ranges));
  if (result.payload_bytes() > port_->frame_bytes()) return PayloadTooLarge(*port_);
  ports_.meter()[port_->kind].sent += result.payload_bytes();
  return port_->Deliver(request, readable.ranges, reply);
}

absl::Status Responder::Upload(JobBackend& job, Frame& request) {
  const v1::FrameHeader& header = request.header;
  ASSIGN_OR_RETURN(const std::size_t bytes, PayloadBytes(header, *port_));
  ASSIGN_OR_RETURN(const Buffer payload, port_->Receive(request, bytes));
  ports_.meter()[port_->kind].received += bytes;
  if (header.has_scatter()) {
    ASSIGN_OR_RETURN(
        consumed_, WhenNotEarly(job, header, gone_, [&] { return job.Scatter(header, payload); }));
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const Event written, WhenNotEarly(job, header, gone_, [&] {
                     return job.Write(header, payload.view);
                   }));
  return written.Wait();
}

}  // namespace paramd::transport
