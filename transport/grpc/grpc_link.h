// The "grpc" transport: payloads travel in the frames.
#pragma once

#include <memory>
#include <string>

#include "transport/framed_link.h"
#include "transport/grpc/dialer.h"

namespace paramd::transport {

absl::StatusOr<HalfLink> OpenGrpcHalfLink(const Dialer& dialer, Direction direction);

absl::StatusOr<std::unique_ptr<Link>> ConnectGrpc(const Dialer& dialer,
                                                  const std::string& fallback_reason);

}  // namespace paramd::transport
