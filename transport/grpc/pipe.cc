#include "transport/grpc/pipe.h"

#include <iterator>

#include "core/status.h"
#include "grpcpp/channel.h"
#include "transport/grpc/channel.h"

namespace paramd::transport {
namespace {

// Completion-queue tags. Only their addresses matter.
char started_tag;
char written_tag;
char read_tag;
char finished_tag;

}  // namespace

Pipe::Pipe(const std::shared_ptr<grpc::Channel>& channel, std::string peer, std::uint32_t window)
    : peer_(std::move(peer)),
      window_(window),
      call_(grpc::GenericStub(channel).PrepareCall(&context_, kExchangeMethod, &events_)) {
  call_->StartCall(&started_tag);
  thread_ = std::thread([this] { Run(); });
}

Pipe::~Pipe() {
  Cancel();
  thread_.join();
}

void Pipe::Submit(Exchange exchange) {
  absl::Status failure;
  {
    const MutexLock lock(mutex_);
    if (failure_.ok()) {
      queued_.push_back(std::move(exchange));
      WriteNext();
      return;
    }
    failure = failure_;
  }
  exchange.done(failure, 0);
}

absl::Status Pipe::failure() {
  const MutexLock lock(mutex_);
  return failure_;
}

Completion Pipe::Ask(v1::FrameHeader header, std::shared_ptr<v1::FrameHeader::Result> result) {
  Completion completion(1);
  Submit(
      {[header = std::move(header)](std::uint32_t) { return Frame{header}; },
       [completion, result = std::move(result)](const absl::StatusOr<Frame>& reply, std::uint32_t) {
         if (reply.ok() && result) *result = reply->header.result();
         completion.Finish(reply.status());
       }});
  return completion;
}

void Pipe::WriteNext() {
  if (!can_write_ || ended_ || queued_.empty() || in_flight_.size() == window_) return;
  can_write_ = false;
  Exchange& next = in_flight_.emplace_back(std::move(queued_.front()));
  queued_.pop_front();
  const auto turn = static_cast<std::uint32_t>(sent_++ % window_);
  const absl::StatusOr<Frame> frame = std::exchange(next.request, nullptr)(turn);
  if (frame.ok()) return call_->Write(Encode(*frame), &written_tag);
  failure_ = frame.status();
  context_.TryCancel();
}

void Pipe::Run() {
  grpc::Status status;
  void* tag = nullptr;
  bool ok = false;
  while (events_.Next(&tag, &ok)) {
    if (tag == &finished_tag) {
      Fail(IsRefusal(FromGrpc(status))
               ? Annotate(FromGrpc(status), peer_)
               : Unavailable("lost the connection to ", peer_, ": ", status.error_message()));
      events_.Shutdown();
      continue;
    }
    if (tag == &read_tag && ok && !Deliver()) context_.TryCancel();
    const MutexLock lock(mutex_);
    if (tag != &read_tag) can_write_ = ok;
    // One read is always pending, so a broken stream is noticed there.
    if (tag != &written_tag && ok) {
      call_->Read(&incoming_, &read_tag);
    } else if (tag != &written_tag) {
      ended_ = true;
      call_->Finish(&status, &finished_tag);
    }
    WriteNext();
  }
}

bool Pipe::Deliver() {
  decltype(Exchange::done) done;
  std::uint32_t turn = 0;
  {
    const MutexLock lock(mutex_);
    if (in_flight_.empty()) return false;
    done = std::move(in_flight_.front().done);
    turn = static_cast<std::uint32_t>((sent_ - in_flight_.size()) % window_);
  }
  absl::StatusOr<Frame> frame = Decode(incoming_);
  incoming_.Clear();
  if (frame.ok() && frame->header.result().has_error()) {
    frame = FromProto(frame->header.result().error());
  }
  done(std::move(frame), turn);
  const MutexLock lock(mutex_);
  in_flight_.pop_front();
  return true;
}

void Pipe::Fail(const absl::Status& status) {
  std::deque<Exchange> failed;
  absl::Status failure;
  {
    const MutexLock lock(mutex_);
    failure_.Update(status);
    failure = failure_;
    failed.swap(in_flight_);
    std::ranges::move(queued_, std::back_inserter(failed));
    queued_.clear();
  }
  for (const Exchange& exchange : failed) exchange.done(failure, 0);
}

}  // namespace paramd::transport
