#include "server/security/cutoff.h"

#include <string_view>

#include "grpc/grpc.h"
#include "grpcpp/server_context.h"

namespace paramd::server {
namespace {

namespace intercept = grpc::experimental;

class WatchToken final : public intercept::Interceptor {
 public:
  WatchToken(Gate& gate, grpc::ServerContextBase& context) : gate_(gate), context_(context) {}

  void Intercept(intercept::InterceptorBatchMethods* batch) override {
    if (batch->QueryInterceptionHookPoint(
            intercept::InterceptionHookPoints::POST_RECV_INITIAL_METADATA)) {
      // The gate's thread may cancel the call just as the context is destroyed, so it gets a
      // reference of its own.
      grpc_call_ref(context_.c_call());
      const std::shared_ptr<grpc_call> call(context_.c_call(), grpc_call_unref);
      // UNAVAILABLE has a trainer read its credentials again, and rejoin if they are good.
      pass_ = gate_.Watch(context_, [call] {
        grpc_call_cancel_with_status(call.get(), GRPC_STATUS_UNAVAILABLE, "the token was removed",
                                     nullptr);
      });
    }
    batch->Proceed();
  }

 private:
  Gate& gate_;
  grpc::ServerContextBase& context_;
  std::shared_ptr<const Gate::Pass> pass_;
};

class Cutoff final : public intercept::ServerInterceptorFactoryInterface {
 public:
  explicit Cutoff(Gate& gate) : gate_(gate) {}

  intercept::Interceptor* CreateServerInterceptor(intercept::ServerRpcInfo* call) override {
    const std::string_view method = call->method() != nullptr ? call->method() : "";
    if (method == "/paramd.v1.Coordinator/Join") return nullptr;
    return new WatchToken(gate_, *call->server_context());
  }

 private:
  Gate& gate_;
};

}  // namespace

std::unique_ptr<intercept::ServerInterceptorFactoryInterface> NewCutoff(Gate& gate) {
  return std::make_unique<Cutoff>(gate);
}

}  // namespace paramd::server
