#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/rpc/rpc_server.h"

namespace paramd::server {

// Serves gRPC health on a port of its own, since a kubelet has neither TLS nor a token. The service
// "" is always SERVING, "ready" follows SetReady, and "started" is SERVING once "ready" has been.
class Probes {
 public:
  static absl::StatusOr<std::unique_ptr<Probes>> Listen(const std::string& address);

  int port() const { return server_->port(); }
  void SetReady(bool ready);

 private:
  Probes() = default;

  std::unique_ptr<RpcServer> server_;
};

}  // namespace paramd::server
