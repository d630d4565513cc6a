#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/rpc/rpc_server.h"

namespace paramd::server {

// gRPC health on a port of its own, since a kubelet has neither TLS nor a token. The service ""
// serves for as long as this lives, and "ready" when told.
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
