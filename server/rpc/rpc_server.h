#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "grpcpp/server.h"
#include "server/rpc/listener.h"
#include "server/security/gate.h"

namespace paramd::server {

// Serves some services, health and reflection on one port, for as long as it lives.
class RpcServer {
 public:
  // Every call must pass `gate`. Without one, the port is open to all. The gate and the services
  // outlive the server.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(
      const std::string& address, const std::vector<grpc::Service*>& services, Gate* gate);
  ~RpcServer();

  int port() const { return listener_->port(); }
  grpc::HealthCheckServiceInterface& health() const { return *server_->GetHealthCheckService(); }

 private:
  RpcServer() = default;

  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<Listener> listener_;
};

}  // namespace paramd::server
