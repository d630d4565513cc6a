#include "transport/grpc/bearer.h"

#include "core/headroom.h"
#include "core/mutex.h"
#include "core/periodic.h"
#include "core/status.h"
#include "core/text.h"
#include "grpcpp/generic/generic_stub.h"
#include "transport/security/tokens.h"

namespace paramd::transport {
namespace {

namespace intercept = grpc::experimental;

constexpr std::chrono::milliseconds kRenewalPause(500);
constexpr std::chrono::seconds kRenewalTimeout(2);

class AddToken final : public intercept::Interceptor {
 public:
  AddToken(std::string token, std::string caller)
      : token_(std::move(token)), caller_(std::move(caller)) {}

  void Intercept(intercept::InterceptorBatchMethods* batch) override {
    if (batch->QueryInterceptionHookPoint(
            intercept::InterceptionHookPoints::PRE_SEND_INITIAL_METADATA)) {
      batch->GetSendInitialMetadata()->emplace(kAuthorizationKey, kBearerPrefix + token_);
      batch->GetSendInitialMetadata()->emplace(kCallerKey, caller_);
    }
    batch->Proceed();
  }

 private:
  const std::string token_;
  const std::string caller_;
};

class Bearer final : public intercept::ClientInterceptorFactoryInterface {
 public:
  Bearer(TokenSource source, ChannelSource redial, std::string token)
      : source_(std::move(source)),
        redial_(std::move(redial)),
        token_(std::move(token)),
        renewer_(WhenThreadStarts(
            [this] { return RunPeriodically(kRenewalPause, [this] { Renew(); }); })) {}

  intercept::Interceptor* CreateClientInterceptor(intercept::ClientRpcInfo* /*call*/) override {
    return new AddToken(Latest().first, caller_);
  }

 private:
  // Returns the current token, and how often it has changed.
  std::pair<std::string, std::uint64_t> Latest() {
    const MutexLock lock(mutex_);
    const std::string latest = source_().value_or(token_);
    if (std::exchange(token_, latest) != latest) ++changes_;
    return {latest, changes_};
  }

  void Renew() {
    const auto [token, changes] = Latest();
    if (changes != renewed_changes_ && Present(token)) renewed_changes_ = changes;
  }

  // Returns false if the daemon refuses the token, as it does until the rotation has reached it.
  bool Present(const std::string& token) const {
    const absl::StatusOr<std::shared_ptr<grpc::Channel>> channel = redial_();
    if (!channel.ok()) return false;
    grpc::ClientContext context;
    context.AddMetadata(kAuthorizationKey, kBearerPrefix + token);
    context.AddMetadata(kCallerKey, caller_);
    context.set_deadline(std::chrono::system_clock::now() + kRenewalTimeout);
    grpc::CompletionQueue events;
    const grpc::Slice empty;
    const auto call = grpc::GenericStub(*channel).PrepareUnaryCall(
        &context, "/grpc.health.v1.Health/Check", grpc::ByteBuffer(&empty, 1), &events);
    grpc::ByteBuffer response;
    grpc::Status status;
    call->StartCall();
    call->Finish(&response, &status, &status);
    void* tag = nullptr;
    bool ok = false;
    events.Next(&tag, &ok);
    return status.ok();
  }

  const TokenSource source_;
  const ChannelSource redial_;
  const std::string caller_ = RandomHex() + RandomHex();
  Mutex mutex_;
  std::string token_ ABSL_GUARDED_BY(mutex_);
  std::uint64_t changes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::uint64_t renewed_changes_ = 0;  // Only the renewer uses it.
  std::jthread renewer_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<intercept::ClientInterceptorFactoryInterface>> NewBearer(
    TokenSource source, ChannelSource redial) {
  ASSIGN_OR_RETURN(std::string first, source());
  return std::make_unique<Bearer>(std::move(source), std::move(redial), std::move(first));
}

}  // namespace paramd::transport
