#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "grpcpp/impl/service_type.h"
#include "server/coordinator/catalog.h"
#include "server/security/gate.h"
#include "server/snapshot/store.h"
#include "transport/grpc/admission.h"

namespace paramd::server {

struct RunningCoordinator {
  std::unique_ptr<grpc::Service> service;
  // Thread-safe, and valid for as long as `service` lives.
  std::function<v1::ClusterStatus()> status;
};

// The paramd.v1.Coordinator service: feeds the state machine its events, and carries out its
// effects. It must outlive the server that it is registered with.
absl::StatusOr<RunningCoordinator> StartCoordinator(const Settings& settings,
                                                    std::unique_ptr<Catalog> catalog,
                                                    snapshot::Store store,
                                                    transport::Admission& admission, Gate& gate);

}  // namespace paramd::server
