#include "transport/grpc/channel.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/synchronization/mutex.h"
#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"
#include "grpc/support/log.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/server_builder.h"
#include "transport/grpc/bearer.h"
#include "transport/security/cleartext.h"

namespace paramd::transport {
namespace {

constexpr int kPingIntervalMs = 10'000;

// Pings are the heartbeat: gRPC's own threads answer them, whatever the caller's are doing.
constexpr auto kSharedSettings = std::to_array<std::pair<const char*, int>>({
    {GRPC_ARG_KEEPALIVE_TIME_MS, kPingIntervalMs},
    {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kPingTimeoutMs},
    {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
    {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, 4 * kMiB},
    {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 8 * kMiB},
    {GRPC_ARG_HTTP2_BDP_PROBE, 0},
    {GRPC_ARG_ENABLE_CHANNELZ, 0},
});

// gRPC receives into fresh 64 KiB blocks from malloc. At first glibc returns such blocks to the
// kernel as they are freed, and faulting them in again costs more than the network does. Unless the
// user has set its limits, glibc keeps twice the size of the largest block that was ever freed, so
// freeing one large block is enough.
void KeepReceiveBuffersResident() {
  void* volatile block = std::malloc(16 * kMiB);
  std::free(block);
}

bool IsHost(const std::string& host) {
  const std::string name = WithoutBrackets(host);
  const bool bracketed = name != host;
  return !name.empty() && std::ranges::all_of(name, [&](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_' || (bracketed && c == ':');
  });
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> Encryption(
    const Credentials& credentials) {
  if (!credentials.tls) return grpc::InsecureChannelCredentials();
  ASSIGN_OR_RETURN(const Tls tls, credentials.tls());
  return grpc::SslCredentials({tls.ca, tls.key, tls.certificate});
}

using Interceptors =
    std::vector<std::unique_ptr<grpc::experimental::ClientInterceptorFactoryInterface>>;

absl::StatusOr<std::shared_ptr<grpc::Channel>> OpenChannel(std::string address,
                                                           const Credentials& credentials,
                                                           Interceptors interceptors) {
  if (!credentials.tls) {
    ASSIGN_OR_RETURN(address, CleartextTarget(address, credentials.token != nullptr));
  }
  ASSIGN_OR_RETURN(const HostPort peer, ParseAddress(address));
  KeepReceiveBuffersResident();
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : kSharedSettings) arguments.SetInt(name, value);
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // A proxy that was set for downloading models must not carry the cluster's traffic.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);  // Retries would keep borrowed payloads alive.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  if (!credentials.server_name.empty()) arguments.SetSslTargetNameOverride(credentials.server_name);
  ASSIGN_OR_RETURN(const auto encryption, Encryption(credentials));
  return grpc::experimental::CreateCustomChannelWithInterceptors(
      absl::StrCat("dns:///", peer.host, ":", peer.port), encryption, arguments,
      std::move(interceptors));
}

}  // namespace

std::string WithoutBrackets(const std::string& host) {
  const bool bracketed = host.size() > 2 && host.front() == '[' && host.back() == ']';
  return bracketed ? host.substr(1, host.size() - 2) : host;
}

absl::StatusOr<HostPort> ParseAddress(const std::string& address) {
  const std::size_t colon = address.rfind(':');
  HostPort parsed{address.substr(0, colon)};
  if (colon == std::string::npos || !IsHost(parsed.host) ||
      !absl::SimpleAtoi(address.substr(colon + 1), &parsed.port) || parsed.port < 0 ||
      parsed.port > 65535) {
    return InvalidArgument("the address ", Quoted(address), " is not of the form HOST:PORT");
  }
  return parsed;
}

absl::StatusOr<std::shared_ptr<grpc::Channel>> NewChannel(const std::string& address,
                                                          const Credentials& credentials) {
  Interceptors interceptors;
  if (credentials.token) {
    const auto redial = [address, credentials] { return OpenChannel(address, credentials, {}); };
    ASSIGN_OR_RETURN(interceptors.emplace_back(), NewBearer(credentials.token, redial));
  }
  return OpenChannel(address, credentials, std::move(interceptors));
}

std::string ExplainConnectFailure(const absl::Status& status, const Credentials& credentials) {
  const auto says = [&](const char* words) { return absl::StrContains(status.message(), words); };
  if (says("DNS resolution failed")) return "the name does not resolve";
  if (says("Peer name")) return "its certificate does not name that host";
  if (says("handshake") || says("Handshake")) {
    return "the TLS handshake failed: it has no TLS, or its certificate has expired or is not "
           "signed by a trusted authority";
  }
  if (!says("Socket closed") && !says("reset by peer") && !says("Broken pipe")) return "";
  if (!credentials.tls) {
    return "it hangs up, as a daemon with TLS does on a caller without (see PARAMD_CREDENTIALS), "
           "or another user's daemon, or one that has too many open files";
  }
  return "it hangs up, as a daemon with --mutual-tls does without a tls.crt that it trusts, "
         "or one that has too many open files";
}

void ConfigureServer(grpc::ServerBuilder& builder) {
  KeepReceiveBuffersResident();
  for (const auto& [name, value] : kSharedSettings) builder.AddChannelArgument(name, value);
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kPingIntervalMs / 2);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kPingTimeoutMs);
}

void AdoptGrpc() {
  // Debian's Abseil looks for lock cycles at each of gRPC's locks, under one global lock.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // gRPC's errors reach us as statuses. Its own lines only repeat them, at great length.
  if (secure_getenv("GRPC_VERBOSITY") == nullptr) gpr_set_log_function([](gpr_log_func_args*) {});
}

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace paramd::transport
