#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "grpcpp/support/client_interceptor.h"

namespace paramd::transport {

using TokenSource = std::function<absl::StatusOr<std::string>()>;

// Adds a token to each call of a channel. While the source fails, as in the middle of a rotation,
// it adds the last one that it gave.
absl::StatusOr<std::unique_ptr<grpc::experimental::ClientInterceptorFactoryInterface>> NewBearer(
    TokenSource source);

}  // namespace paramd::transport
