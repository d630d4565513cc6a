#pragma once

#include <memory>
#include <set>

#include "grpcpp/impl/service_type.h"
#include "transport/grpc/admission.h"
#include "transport/host.h"
#include "transport/kind.h"

namespace paramd::transport {

// The paramd.v1.Shard service, with one thread for each stream. `host` and `admission` outlive it.
// It offers grpc whatever `offered` says.
std::unique_ptr<grpc::Service> NewShardService(Host& host, std::set<Kind> offered,
                                               Admission& admission);

}  // namespace paramd::transport
