#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "grpcpp/channel.h"
#include "grpcpp/support/client_interceptor.h"

namespace paramd::transport {

using TokenSource = std::function<absl::StatusOr<std::string>()>;
using ChannelSource = std::function<absl::StatusOr<std::shared_ptr<grpc::Channel>>()>;

// Adds a token to each call of a channel. While `source` fails, as in the middle of a rotation, the
// last good token is used.
//
// A daemon cuts off the streams of a token that was removed. So when the token changes, the bearer
// presents the new one on behalf of its open streams, through a bare channel from `redial`.
absl::StatusOr<std::unique_ptr<grpc::experimental::ClientInterceptorFactoryInterface>> NewBearer(
    TokenSource source, ChannelSource redial);

}  // namespace paramd::transport
