#pragma once

#include <memory>

#include "grpcpp/impl/service_type.h"
#include "transport/host.h"

namespace paramd::transport {

// The paramd.v1.Shard service, with one thread for each stream. `host` outlives it.
std::unique_ptr<grpc::Service> NewShardService(Host& host, bool allow_shm);

}  // namespace paramd::transport
