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
  Bearer(std::filesystem::path file, std::string token)
      : file_(std::move(file)), token_(std::move(token)) {}

  intercept::Interceptor* CreateClientInterceptor(intercept::ClientRpcInfo* /*call*/) override {
    const MutexLock lock(mutex_);
    if (const auto tokens = ReadSomeTokens(file_); tokens.ok()) token_ = tokens->front();
    return new AddToken(token_);
  }

 private:
  const std::filesystem::path file_;
  Mutex mutex_;
  std::string token_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<std::unique_ptr<intercept::ClientInterceptorFactoryInterface>> NewBearer(
    const std::filesystem::path& token_file) {
  ASSIGN_OR_RETURN(const std::vector<std::string> tokens, ReadSomeTokens(token_file));
  return std::make_unique<Bearer>(token_file, tokens.front());
}

}  // namespace paramd::transport
