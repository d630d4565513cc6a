// The gRPC settings that every paramd connection shares.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "grpcpp/support/status.h"

namespace grpc {
class Channel;
class ServerBuilder;
}  // namespace grpc

namespace paramd::transport {

struct HostPort {
  std::string host;  // An IPv6 address keeps its brackets.
  int port = 0;
};

absl::StatusOr<HostPort> ParseAddress(const std::string& address);

// A connection of its own to HOST:PORT, made on first use. Its calls fail if the peer's process
// stays silent for about a minute.
absl::StatusOr<std::shared_ptr<grpc::Channel>> NewChannel(const std::string& address);

void ConfigureServer(grpc::ServerBuilder& builder);

grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

}  // namespace paramd::transport
