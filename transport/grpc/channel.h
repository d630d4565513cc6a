// The gRPC settings that every paramd connection shares.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "grpcpp/support/status.h"
#include "transport/security/credentials.h"

namespace grpc {
class Channel;
class ServerBuilder;
}  // namespace grpc

namespace paramd::transport {

// A connection is given up when a ping, or any data, goes unanswered for this long.
inline constexpr int kPingTimeoutMs = 50'000;

struct HostPort {
  std::string host;  // An IPv6 address keeps its brackets.
  int port = 0;
};

absl::StatusOr<HostPort> ParseAddress(const std::string& address);
std::string WithoutBrackets(const std::string& host);

// Returns a channel with its own connection to HOST:PORT, which is made on first use. Calls fail if
// the peer's process stays silent for about a minute. Without TLS, the address must pass
// CleartextTarget, and an UNAVAILABLE from that check is worth another try.
absl::StatusOr<std::shared_ptr<grpc::Channel>> NewChannel(const std::string& address,
                                                          const Credentials& credentials = {});

// Explains to a user why a call could not connect. Returns an empty string if nothing listens.
std::string ExplainConnectFailure(const absl::Status& status, const Credentials& credentials);

void ConfigureServer(grpc::ServerBuilder& builder);

// Changes process-wide settings. Call it only in a process that uses gRPC for nothing but paramd.
void AdoptGrpc();

// Whether the daemon turned the call away, so that trying again is no use.
inline bool IsRefusal(const absl::Status& status) {
  return absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status) ||
         absl::IsResourceExhausted(status);
}

grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

}  // namespace paramd::transport
