#pragma once

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "grpcpp/support/client_interceptor.h"

namespace paramd::transport {

// Adds the file's first token to each call of a channel. While the file is unreadable, as in the
// middle of a rotation, it adds the last one that it read.
absl::StatusOr<std::unique_ptr<grpc::experimental::ClientInterceptorFactoryInterface>> NewBearer(
    const std::filesystem::path& token_file);

}  // namespace paramd::transport
