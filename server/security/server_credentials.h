#pragma once

#include <memory>

#include "grpcpp/security/server_credentials.h"
#include "server/security/gate.h"

namespace paramd::server {

// Returns credentials under which each handshake uses the gate's latest certificates, and each call
// must pass the gate before its handler runs. The gate and the result must outlive the server.
std::shared_ptr<grpc::ServerCredentials> GuardedBy(Gate& gate);

// Like GuardedBy, but refuses each call with the reason; see Gate::IsStranger.
std::shared_ptr<grpc::ServerCredentials> RefusingStrangers(Gate& gate);

}  // namespace paramd::server
