#include "server/security/gate.h"

#include <openssl/crypto.h>

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "core/text.h"
#include "grpcpp/server_context.h"
#include "transport/security/tokens.h"

namespace paramd::server {
namespace {

// The two streams screen each message themselves.
constexpr auto kReadingMethods = std::to_array<std::string_view>({
    "/paramd.v1.Coordinator/GetStatus",
    "/paramd.v1.Coordinator/GetHistory",
    "/paramd.v1.Coordinator/ListSnapshots",
    "/paramd.v1.Coordinator/VerifySnapshot",
    "/paramd.v1.Coordinator/Session",
    "/paramd.v1.Shard/Exchange",
});

bool OnlyReads(std::string_view method) {
  return std::ranges::count(kReadingMethods, method) > 0 || method.starts_with("/grpc.health.") ||
         method.starts_with("/grpc.reflection.");
}

// Its time tells nothing of how much was right.
bool Holds(const std::vector<std::string>& tokens, std::string_view token) {
  return std::ranges::any_of(tokens, [&](const std::string& known) {
    return known.size() == token.size() &&
           CRYPTO_memcmp(known.data(), token.data(), token.size()) == 0;
  });
}

absl::Status Validate(const SecurityOptions& options) {
  const transport::TlsFiles& tls = options.tls;
  if (tls.ca.empty() != tls.certificate.empty() || tls.ca.empty() != tls.key.empty()) {
    return InvalidArgument("--tls-cert, --tls-key and --tls-ca go together");
  }
  if (options.mutual_tls && tls.ca.empty()) {
    return InvalidArgument("--mutual-tls needs --tls-cert, --tls-key and --tls-ca");
  }
  if (!options.read_only_token_file.empty() && options.token_file.empty()) {
    return InvalidArgument("--read-only-token-file needs --token-file");
  }
  return absl::OkStatus();
}

absl::StatusOr<transport::Tls> ReadOwnTls(const SecurityOptions& options, const std::string& host) {
  ASSIGN_OR_RETURN(transport::Tls tls, transport::ReadTls(options.tls));
  const std::string subject = "the certificate " + Quoted(options.tls.certificate);
  RETURN_IF_ERROR(
      Annotate(transport::CheckValidForServer(tls, host), "trainers would refuse " + subject));
  if (options.mutual_tls) {
    RETURN_IF_ERROR(Annotate(transport::CheckValidForClient(tls),
                             "with --mutual-tls, " + subject + " must also do for a client"));
  }
  return tls;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Gate>> Gate::Open(const SecurityOptions& options,
                                                 const std::string& host) {
  RETURN_IF_ERROR(Validate(options));
  std::unique_ptr<Gate> gate(new Gate());
  gate->mutual_tls_ = options.mutual_tls;
  if (!options.tls.ca.empty()) {
    const auto read = [options, host] { return ReadOwnTls(options, host); };
    ASSIGN_OR_RETURN(gate->tls_, Rotating<transport::Tls>::Open("certificates", read));
  }
  if (!options.token_file.empty()) RETURN_IF_ERROR(gate->OpenTokens(options));
  return gate;
}

absl::Status Gate::OpenTokens(const SecurityOptions& options) {
  const auto read_writers = std::bind_front(transport::ReadSomeTokens, options.token_file);
  ASSIGN_OR_RETURN(writers_, Rotating<Tokens>::Open("tokens", read_writers));
  const std::filesystem::path& path = options.read_only_token_file;
  if (path.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Tokens readers, transport::ReadTokens(path));
  const Tokens writers = writers_->Get();
  if (std::ranges::find_first_of(readers, writers) != readers.end()) {
    return InvalidArgument("a token of --read-only-token-file is also in --token-file");
  }
  const auto read_readers = [path]() -> absl::StatusOr<Tokens> {
    absl::StatusOr<Tokens> tokens = transport::ReadTokens(path);
    return absl::IsNotFound(tokens.status()) ? Tokens() : tokens;  // Deleting it revokes them.
  };
  ASSIGN_OR_RETURN(readers_, Rotating<Tokens>::Open("read-only tokens", read_readers));
  return absl::OkStatus();
}

transport::Credentials Gate::OwnCredentials() {
  transport::Credentials own;
  if (tls_) own.tls = [this] { return tls_->Get(); };
  if (writers_) own.token = [this] { return writers_->Get().front(); };
  return own;
}

Gate::Role Gate::RoleOf(std::string_view authorization) {
  if (!writers_) return Role::kWriter;
  const absl::string_view scheme = transport::kBearerPrefix;
  if (!absl::StartsWithIgnoreCase({authorization.data(), authorization.size()}, scheme)) {
    return Role::kNone;
  }
  const std::string_view token = authorization.substr(scheme.size());
  if (readers_ && Holds(readers_->Get(), token)) return Role::kReader;
  return Holds(writers_->Get(), token) ? Role::kWriter : Role::kNone;
}

absl::Status Gate::Admit(std::string_view method, std::string_view authorization) {
  const Role role = RoleOf(authorization);
  if (role == Role::kWriter || (role == Role::kReader && OnlyReads(method))) {
    return absl::OkStatus();
  }
  CountRefusal();
  if (role == Role::kReader) return PermissionDenied("the token is read-only");
  return absl::UnauthenticatedError(authorization.empty()
                                        ? "the daemon wants a token; see PARAMD_CREDENTIALS"
                                        : "the daemon does not know this token");
}

bool Gate::MayWrite(const grpc::ServerContext& call) {
  const auto& metadata = call.client_metadata();
  const auto [first, end] = metadata.equal_range(transport::kAuthorizationKey);
  const grpc::string_ref value = first == end ? "" : first->second;
  return RoleOf({value.data(), value.size()}) == Role::kWriter;
}

std::optional<transport::Tls> Gate::tls() {
  return tls_ ? std::optional(tls_->Get()) : std::nullopt;
}

}  // namespace paramd::server
