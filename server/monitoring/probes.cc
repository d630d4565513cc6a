#include "server/monitoring/probes.h"

#include "core/status.h"
#include "grpcpp/health_check_service_interface.h"
#include "server/rpc/listening.h"

namespace paramd::server {

absl::StatusOr<std::unique_ptr<Probes>> Probes::Listen(const std::string& address) {
  std::unique_ptr<Probes> probes(new Probes());
  ASSIGN_OR_RETURN(probes->server_,
                   StartServer(address, grpc::InsecureServerCredentials(), {}, probes->port_));
  probes->SetReady(false);
  return probes;
}

Probes::~Probes() {
  if (server_) server_->Shutdown(std::chrono::system_clock::now());  // A Watch never ends.
}

void Probes::SetReady(bool ready) {
  server_->GetHealthCheckService()->SetServingStatus("ready", ready);
}

}  // namespace paramd::server
