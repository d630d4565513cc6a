#pragma once

#include <memory>

#include "grpcpp/security/server_credentials.h"
#include "server/security/gate.h"

namespace paramd::server {

// Credentials for a port on which each handshake uses the gate's latest certificates, and each
// call, to whatever service, must pass the gate before its handler runs. Both outlive the server.
std::shared_ptr<grpc::ServerCredentials> GuardedBy(Gate& gate);

// The same for connections of the gate's strangers. Each call is refused, with the reason.
std::shared_ptr<grpc::ServerCredentials> RefusingStrangers(Gate& gate);

}  // namespace paramd::server
