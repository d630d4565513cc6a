#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "grpcpp/server.h"

namespace paramd::server {

// gRPC health on a port of its own, since a kubelet has neither TLS nor a token. The service ""
// serves for as long as this lives, and "ready" when told.
class Probes {
 public:
  static absl::StatusOr<std::unique_ptr<Probes>> Listen(const std::string& address);
  ~Probes();

  int port() const { return port_; }
  void SetReady(bool ready);

 private:
  Probes() = default;

  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace paramd::server
