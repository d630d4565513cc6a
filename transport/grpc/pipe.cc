#include "transport/grpc/pipe.h"

#include <iterator>

#include "core/status.h"
#include "grpcpp/channel.h"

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
  context_.TryCancel();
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
  exchange.done(failure);
}

void Pipe::WriteNext() {
  if (!can_write_ || ended_ || queued_.empty() || in_flight_.size() == window_) return;
  can_write_ = false;
  Exchange& next = in_flight_.emplace_back(std::move(queued_.front()));
  queued_.pop_front();
  const auto slot = static_cast<std::uint32_t>(sent_++ % window_);
  call_->Write(Encode(std::exchange(next.request, nullptr)(slot)), &written_tag);
}

void Pipe::Run() {
  grpc::Status status;
  void* tag = nullptr;
  bool ok = false;
  while (events_.Next(&tag, &ok)) {
    if (tag == &finished_tag) {
      Fail(Unavailable("lost the connection to ", peer_, ": ", status.error_message()));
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
  Exchange exchange;
  {
    const MutexLock lock(mutex_);
    if (in_flight_.empty()) return false;
    exchange = std::move(in_flight_.front());
    in_flight_.pop_front();
    WriteNext();
  }
  absl::StatusOr<Frame> frame = Decode(incoming_);
  incoming_.Clear();
  if (frame.ok() && frame->header.result().has_error()) {
    frame = FromProto(frame->header.result().error());
  }
  exchange.done(std::move(frame));
  return true;
}

void Pipe::Fail(const absl::Status& status) {
  std::deque<Exchange> failed;
  {
    const MutexLock lock(mutex_);
    failure_ = status;
    failed.swap(in_flight_);
    std::ranges::move(queued_, std::back_inserter(failed));
    queued_.clear();
  }
  for (const Exchange& exchange : failed) exchange.done(status);
}

}  // namespace paramd::transport
