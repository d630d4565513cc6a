#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "grpcpp/impl/service_type.h"
#include "server/coordinator/catalog.h"
#include "server/snapshot/store.h"
#include "transport/grpc/admission.h"

namespace paramd::server {

// The paramd.v1.Coordinator service: feeds the state machine its events, and carries out its
// effects. It must outlive the server that it is registered with.
absl::StatusOr<std::unique_ptr<grpc::Service>> NewCoordinatorService(
    const Settings& settings, std::unique_ptr<Catalog> catalog, snapshot::Store store,
    transport::Admission& admission);

}  // namespace paramd::server
