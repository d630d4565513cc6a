#pragma once

#include <memory>

#include "grpcpp/support/server_interceptor.h"
#include "server/security/gate.h"

namespace paramd::server {

// Ends each call, to whatever service, whose token the gate revokes. The exception is a shard's
// Join, which the coordinator ends itself once the jobs are saved.
std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface> NewCutoff(Gate& gate);

}  // namespace paramd::server
