#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"

namespace paramd::server {

// Serves `services`, health and reflection at HOST:PORT, and sets `port` to the one that it got.
absl::StatusOr<std::unique_ptr<grpc::Server>> StartServer(
    const std::string& address, std::shared_ptr<grpc::ServerCredentials> credentials,
    const std::vector<grpc::Service*>& services, int& port);

absl::Status CannotListen(const std::string& address);

}  // namespace paramd::server
