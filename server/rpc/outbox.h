#pragma once

#include <atomic>
#include <cstddef>

#include "core/limits.h"
#include "core/worker.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/sync_stream.h"

namespace paramd::server {

// Writes to one stream from a thread of its own, so that a slow peer delays nobody else. A peer
// that lets too much pile up is cut off.
template <typename Message>
class Outbox {
 public:
  Outbox(grpc::ServerContext& context, grpc::internal::WriterInterface<Message>& stream)
      : context_(context), stream_(stream) {}

  void Send(const Message& message) {
    const std::size_t bytes = message.ByteSizeLong() + kOverheadBytes;
    if (pending_bytes_.fetch_add(bytes) > kMaxMessageBytes) return context_.TryCancel();
    writer_.Post([this, message, bytes] {
      stream_.Write(message);  // A broken stream is noticed by its reader.
      pending_bytes_ -= bytes;
    });
  }

 private:
  static constexpr std::size_t kOverheadBytes = 256;

  grpc::ServerContext& context_;
  grpc::internal::WriterInterface<Message>& stream_;
  std::atomic<std::size_t> pending_bytes_ = 0;
  Worker writer_;
};

}  // namespace paramd::server
