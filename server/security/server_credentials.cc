// This uses gRPC's C interface. The C++ one cannot keep good certificates when bad ones are written
// over them, or check tokens without TLS.
#include "server/security/server_credentials.h"

#include <unistd.h>

#include <span>

#include "grpc/grpc_security.h"
#include "transport/security/tokens.h"

namespace paramd::server {
namespace {

std::string_view ViewOf(const grpc_slice& slice) {
  return {reinterpret_cast<const char*>(GRPC_SLICE_START_PTR(slice)), GRPC_SLICE_LENGTH(slice)};
}

std::string_view FirstValue(std::span<const grpc_metadata> metadata, std::string_view key) {
  for (const grpc_metadata& entry : metadata) {
    if (ViewOf(entry.key) == key) return ViewOf(entry.value);
  }
  return {};
}

void CheckCall(void* gate, grpc_auth_context* /*peer*/, const grpc_metadata* entries,
               std::size_t count, grpc_process_auth_metadata_done_cb done, void* call) {
  const std::span metadata(entries, count);
  const absl::Status status = static_cast<Gate*>(gate)->Admit(
      FirstValue(metadata, ":path"), FirstValue(metadata, transport::kAuthorizationKey),
      FirstValue(metadata, transport::kCallerKey));
  done(call, nullptr, 0, nullptr, 0, static_cast<grpc_status_code>(status.code()),
       std::string(status.message()).c_str());
}

void RefuseStranger(void* gate, grpc_auth_context* /*peer*/, const grpc_metadata* /*entries*/,
                    std::size_t /*count*/, grpc_process_auth_metadata_done_cb done, void* call) {
  static_cast<Gate*>(gate)->CountRefusal();
  const std::string reason = absl::StrCat("the daemon admits only user ", geteuid(),
                                          ", who runs it; to share it, start it with --token-file");
  done(call, nullptr, 0, nullptr, 0, GRPC_STATUS_UNAUTHENTICATED, reason.c_str());
}

class GuardedCredentials final : public grpc::ServerCredentials {
 public:
  using Check = decltype(&CheckCall);

  // A null `check` lets every call in.
  GuardedCredentials(Gate& gate, Check check) : gate_(gate), check_(check) {}

  void SetAuthMetadataProcessor(
      const std::shared_ptr<grpc::AuthMetadataProcessor>& /*processor*/) override {
    PARAMD_CHECK(false);  // Only the gate may process a call's metadata.
  }

 private:
  int AddPortToServer(const std::string& address, grpc_server* server) override {
    grpc_server_credentials* const credentials =
        gate_.tls() ? NewTlsCredentials() : grpc_insecure_server_credentials_create();
    if (check_ != nullptr) {
      grpc_server_credentials_set_auth_metadata_processor(credentials, {check_, nullptr, &gate_});
    }
    const int port = grpc_server_add_http2_port(server, address.c_str(), credentials);
    grpc_server_credentials_release(credentials);
    return port;
  }

  grpc_server_credentials* NewTlsCredentials() {
    return grpc_ssl_server_credentials_create_with_options(
        grpc_ssl_server_credentials_create_options_using_config_fetcher(
            gate_.checks_certificates() ? GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY
                                        : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE,
            FetchCertificates, this));
  }

  // gRPC calls it before each handshake.
  static grpc_ssl_certificate_config_reload_status FetchCertificates(
      void* self, grpc_ssl_server_certificate_config** config) {
    auto& credentials = *static_cast<GuardedCredentials*>(self);
    const MutexLock lock(credentials.mutex_);
    const transport::Tls tls = credentials.gate_.tls().value();
    if (std::exchange(credentials.in_use_, tls) == tls) {
      return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    }
    const grpc_ssl_pem_key_cert_pair pair = {tls.key.c_str(), tls.certificate.c_str()};
    *config = grpc_ssl_server_certificate_config_create(tls.ca.c_str(), &pair, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  Gate& gate_;
  const Check check_;
  Mutex mutex_;
  transport::Tls in_use_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<grpc::ServerCredentials> GuardedBy(Gate& gate) {
  return std::make_shared<GuardedCredentials>(gate, gate.checks_tokens() ? CheckCall : nullptr);
}

std::shared_ptr<grpc::ServerCredentials> RefusingStrangers(Gate& gate) {
  return std::make_shared<GuardedCredentials>(gate, RefuseStranger);
}

}  // namespace paramd::server
