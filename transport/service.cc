#include "transport/service.h"

#include "grpcpp/server_context.h"
#include "grpcpp/support/method_handler.h"
#include "grpcpp/support/sync_stream.h"
#include "transport/grpc/channel.h"
#include "transport/responder.h"

namespace paramd::transport {
namespace {

using RawStream = grpc::ServerReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

// The method is registered as generated code would do it, but it takes raw bytes.
class ShardService final : public grpc::Service {
 public:
  ShardService(ShardBackend& backend, PortRegistry& ports, Admission& admission, MayWrite may_write)
      : backend_(backend), ports_(ports), admission_(admission), may_write_(std::move(may_write)) {
    using grpc::internal::BidiStreamingHandler;
    AddMethod(new grpc::internal::RpcServiceMethod(
        kExchangeMethod, grpc::internal::RpcMethod::BIDI_STREAMING,
        new BidiStreamingHandler<ShardService, grpc::ByteBuffer, grpc::ByteBuffer>(
            &ShardService::Exchange, this)));
  }

 private:
  grpc::Status Exchange(grpc::ServerContext* context, RawStream* stream) {
    const auto ticket = admission_.AdmitStream();
    if (!ticket.ok()) return ToGrpc(ticket.status());
    Responder responder(
        backend_, ports_, [context] { return context->IsCancelled(); },
        [context] { context->TryCancel(); }, may_write_(*context));
    while (true) {
      grpc::ByteBuffer request;
      if (!stream->Read(&request) || !stream->Write(Encode(responder.Answer(Decode(request))))) {
        return grpc::Status::OK;
      }
    }
  }

  ShardBackend& backend_;
  PortRegistry& ports_;
  Admission& admission_;
  const MayWrite may_write_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewShardService(ShardBackend& backend, PortRegistry& ports,
                                               Admission& admission, MayWrite may_write) {
  return std::make_unique<ShardService>(backend, ports, admission, std::move(may_write));
}

}  // namespace paramd::transport
