#pragma once

#include <functional>
#include <memory>

#include "grpcpp/impl/service_type.h"
#include "transport/backend.h"
#include "transport/grpc/admission.h"
#include "transport/port_registry.h"

namespace grpc {
class ServerContext;
}

namespace paramd::transport {

// Whether the caller's credentials allow more than reading.
using MayWrite = std::function<bool(const grpc::ServerContext&)>;

// Returns the paramd.v1.Shard service, which has one thread for each stream. The references must
// outlive it.
std::unique_ptr<grpc::Service> NewShardService(ShardBackend& backend, PortRegistry& ports,
                                               Admission& admission, MayWrite may_write);

}  // namespace paramd::transport
