#include "transport/grpc/bearer.h"

#include "core/mutex.h"
#include "core/status.h"
#include "transport/security/tokens.h"

namespace paramd::transport {
namespace {

namespace intercept = grpc::experimental;

class AddToken final : public intercept::Interceptor {
 public:
  explicit AddToken(std::string token) : token_(std::move(token)) {}

  void Intercept(intercept::InterceptorBatchMethods* batch) override {
    if (batch->QueryInterceptionHookPoint(
            intercept::InterceptionHookPoints::PRE_SEND_INITIAL_METADATA)) {
      batch->GetSendInitialMetadata()->emplace(kAuthorizationKey, kBearerPrefix + token_);
    }
    batch->Proceed();
  }

 private:
  const std::string token_;
};

class Bearer final : public intercept::ClientInterceptorFactoryInterface {
 public:
  Bearer(TokenSource source, std::string token)
      : source_(std::move(source)), token_(std::move(token)) {}

  intercept::Interceptor* CreateClientInterceptor(intercept::ClientRpcInfo* /*call*/) override {
    const MutexLock lock(mutex_);
    token_ = source_().value_or(token_);
    return new AddToken(token_);
  }

 private:
  const TokenSource source_;
  Mutex mutex_;
  std::string token_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<std::unique_ptr<intercept::ClientInterceptorFactoryInterface>> NewBearer(
    TokenSource source) {
  ASSIGN_OR_RETURN(std::string first, source());
  return std::make_unique<Bearer>(std::move(source), std::move(first));
}

}  // namespace paramd::transport
