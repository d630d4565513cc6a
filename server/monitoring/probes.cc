#include "server/monitoring/probes.h"

#include "core/status.h"
#include "grpcpp/health_check_service_interface.h"

namespace paramd::server {

absl::StatusOr<std::unique_ptr<Probes>> Probes::Listen(const std::string& address) {
  std::unique_ptr<Probes> probes(new Probes());
  ASSIGN_OR_RETURN(probes->server_, RpcServer::Start(address, {}, /*gate=*/nullptr));
  probes->SetReady(false);
  probes->server_->health().SetServingStatus("started", false);
  return probes;
}

void Probes::SetReady(bool ready) {
  if (ready) server_->health().SetServingStatus("started", true);
  server_->health().SetServingStatus("ready", ready);
}

}  // namespace paramd::server
