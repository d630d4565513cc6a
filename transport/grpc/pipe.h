#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "core/mutex.h"
#include "grpcpp/generic/generic_stub.h"
#include "transport/completion.h"
#include "transport/grpc/frame.h"

namespace paramd::transport {

// One request, and what to do with its result.
struct Exchange {
  // Builds the frame when its turn comes. `turn` is below the pipe's window, and no other exchange
  // has it until `done` returns. An error breaks the pipe.
  std::function<absl::StatusOr<Frame>(std::uint32_t turn)> request;
  // It is called once, on any thread, with the shard's frame or the error.
  std::function<void(absl::StatusOr<Frame>, std::uint32_t turn)> done;
};

// The trainer's end of one Exchange stream, with at most `window` requests in flight. Thread-safe.
class Pipe {
 public:
  // `peer` names the shard in errors.
  Pipe(const std::shared_ptr<grpc::Channel>& channel, std::string peer, std::uint32_t window);
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  ~Pipe();

  void Submit(Exchange exchange);
  void Cancel() { context_.TryCancel(); }
  absl::Status failure();

  // Sends a frame without a payload. `result`, if given, is filled in before the completion.
  Completion Ask(v1::FrameHeader header, std::shared_ptr<v1::FrameHeader::Result> result = nullptr);

 private:
  void Run();
  void WriteNext() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Deliver();
  void Fail(const absl::Status& status);

  const std::string peer_;
  const std::uint32_t window_;
  grpc::ClientContext context_;
  grpc::CompletionQueue events_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
  grpc::ByteBuffer incoming_;

  Mutex mutex_;
  std::deque<Exchange> queued_ ABSL_GUARDED_BY(mutex_);
  std::deque<Exchange> in_flight_ ABSL_GUARDED_BY(mutex_);
  std::uint64_t sent_ ABSL_GUARDED_BY(mutex_) = 0;
  bool can_write_ ABSL_GUARDED_BY(mutex_) = false;
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);

  std::thread thread_;
};

}  // namespace paramd::transport
