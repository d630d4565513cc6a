#include "server/security/gate.h"

#include <openssl/crypto.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "core/file.h"
#include "core/limits.h"
#include "core/periodic.h"
#include "core/text.h"
#include "grpcpp/server_context.h"
#include "transport/security/socket_owner.h"
#include "transport/security/tokens.h"

namespace paramd::server {
namespace {

// This leaves time for a token file to be written whole, and for a caller to present its new token.
constexpr std::chrono::seconds kRotationGrace(3);
constexpr std::chrono::milliseconds kRevocationPause(500);

// Methods that a read-only token may call. Session and Exchange also check each message.
constexpr auto kReadingMethods = std::to_array<std::string_view>({
    "/paramd.v1.Coordinator/Identify",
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

// Compares in constant time, so that timing does not reveal how much of a token was right.
bool Holds(const std::vector<std::string>& tokens, std::string_view token) {
  return std::ranges::any_of(tokens, [&](const std::string& known) {
    return known.size() == token.size() &&
           CRYPTO_memcmp(known.data(), token.data(), token.size()) == 0;
  });
}

std::string_view MetadataOf(const grpc::ServerContextBase& call, const char* key) {
  const auto [first, end] = call.client_metadata().equal_range(key);
  return first == end ? std::string_view()
                      : std::string_view(first->second.data(), first->second.size());
}

// While a file stays invalid, no token is added from it, but tokens that were removed from it are
// revoked.
std::vector<std::string> TokensInForce(Rotating<std::vector<std::string>>& file,
                                       const std::filesystem::path& path) {
  std::vector<std::string> tokens = file.Get();
  if (!file.IsBadFor(kRotationGrace)) return tokens;
  const absl::StatusOr<std::string> text = ReadFile(path, kMiB);
  if (!text.ok()) return absl::IsNotFound(text.status()) ? std::vector<std::string>() : tokens;
  const std::vector<std::string> lines = transport::TokenLines(*text);
  std::erase_if(tokens, [&](const std::string& token) { return !Holds(lines, token); });
  return tokens;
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
  gate->options_ = options;
  if (!options.tls.ca.empty()) {
    const auto read = [options, host] { return ReadOwnTls(options, host); };
    ASSIGN_OR_RETURN(gate->tls_, Rotating<transport::Tls>::Open("certificates", read));
  }
  if (options.token_file.empty()) return gate;
  RETURN_IF_ERROR(gate->OpenTokens(options));
  gate->revoker_ =
      RunPeriodically(kRevocationPause, std::bind_front(&Gate::RevokeLapsed, gate.get()));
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
    // Deleting the file revokes its tokens.
    return absl::IsNotFound(tokens.status()) ? Tokens() : tokens;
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

bool Gate::IsStranger(int connection) const {
  if (!options_.is_private()) return false;
  const absl::StatusOr<transport::Endpoint> ours = transport::LocalEnd(connection);
  const absl::StatusOr<transport::Endpoint> theirs = transport::RemoteEnd(connection);
  if (!ours.ok() || !theirs.ok()) return true;
  const absl::StatusOr<uid_t> user = transport::SocketOwner(*theirs, *ours);
  // The last test shows that the connection is still open. Otherwise the owner could be that of a
  // later connection on the same ports.
  return !user.ok() || *user != geteuid() || !transport::RemoteEnd(connection).ok();
}

Gate::Role Gate::Accepted::RoleOf(std::string_view authorization) const {
  const absl::string_view scheme = transport::kBearerPrefix;
  if (!absl::StartsWithIgnoreCase({authorization.data(), authorization.size()}, scheme)) {
    return Role::kNone;
  }
  const std::string_view token = authorization.substr(scheme.size());
  if (Holds(readers, token)) return Role::kReader;
  return Holds(writers, token) ? Role::kWriter : Role::kNone;
}

Gate::Accepted Gate::ReadAccepted() {
  return {TokensInForce(*writers_, options_.token_file),
          readers_ ? TokensInForce(*readers_, options_.read_only_token_file) : Tokens()};
}

Gate::Role Gate::RoleOf(std::string_view authorization) {
  return writers_ ? ReadAccepted().RoleOf(authorization) : Role::kWriter;
}

absl::Status Gate::Admit(std::string_view method, std::string_view authorization,
                         std::string_view caller) {
  const Role role = RoleOf(authorization);
  if (role == Role::kWriter || (role == Role::kReader && OnlyReads(method))) {
    if (!caller.empty()) Renew(caller, authorization, role);
    return absl::OkStatus();
  }
  CountRefusal();
  if (role == Role::kReader) return PermissionDenied("the token is read-only");
  return absl::UnauthenticatedError(authorization.empty()
                                        ? "the daemon wants a token; see PARAMD_CREDENTIALS"
                                        : "the daemon does not know this token");
}

bool Gate::MayWrite(const grpc::ServerContextBase& call) {
  return RoleOf(MetadataOf(call, transport::kAuthorizationKey)) == Role::kWriter;
}

std::shared_ptr<const Gate::Pass> Gate::Watch(const grpc::ServerContextBase& call,
                                              std::function<void()> on_revoked) {
  auto pass = std::make_shared<Pass>();
  if (!writers_) return pass;
  pass->on_revoked_ = std::move(on_revoked);
  pass->authorization_ = MetadataOf(call, transport::kAuthorizationKey);
  pass->role_ = std::max(RoleOf(pass->authorization_), Role::kReader);
  pass->last_valid_ = std::chrono::steady_clock::now();
  const MutexLock lock(mutex_);
  passes_.emplace(MetadataOf(call, transport::kCallerKey), pass);
  return pass;
}

void Gate::Renew(std::string_view caller, std::string_view authorization, Role role) {
  // These are released after the lock, since dropping the last reference calls into gRPC.
  std::vector<std::shared_ptr<Pass>> held;
  const MutexLock lock(mutex_);
  for (auto [entry, end] = passes_.equal_range(caller); entry != end; ++entry) {
    const std::shared_ptr<Pass>& pass = held.emplace_back(entry->second.lock());
    if (pass && role >= pass->role_) pass->authorization_ = authorization;
  }
}

void Gate::RevokeLapsed() {
  const auto now = std::chrono::steady_clock::now();
  const Accepted accepted = ReadAccepted();
  std::vector<std::shared_ptr<Pass>> held;
  std::vector<Pass*> lapsed;
  {
    const MutexLock lock(mutex_);
    std::erase_if(passes_, [&](const auto& entry) {
      Pass* const pass = held.emplace_back(entry.second.lock()).get();
      if (pass == nullptr) return true;
      if (accepted.RoleOf(pass->authorization_) >= pass->role_) pass->last_valid_ = now;
      if (now - pass->last_valid_ <= kRotationGrace) return false;
      lapsed.push_back(pass);
      return true;
    });
  }
  if (lapsed.empty()) return;
  Log({Severity::kWarning,
       absl::StrCat("cutting off the calls of removed tokens: ", lapsed.size())});
  for (Pass* const pass : lapsed) {
    pass->revoked_ = true;
    if (pass->on_revoked_) pass->on_revoked_();
  }
}

std::optional<transport::Tls> Gate::tls() {
  return tls_ ? std::optional(tls_->Get()) : std::nullopt;
}

}  // namespace paramd::server
