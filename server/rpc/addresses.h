// What a HOST:PORT to listen at stands for.
#pragma once

#include <sys/socket.h>

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace paramd::server {

// At least one.
absl::StatusOr<std::vector<sockaddr_storage>> Resolve(const std::string& address);

// Whether listening there lets other machines in.
absl::StatusOr<bool> IsBeyondLoopback(const std::string& address);

}  // namespace paramd::server
