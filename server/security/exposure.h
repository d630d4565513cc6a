#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace paramd::server {

// Whether listening at `host` lets other machines in. An IPv6 address has its brackets.
absl::StatusOr<bool> IsBeyondLoopback(const std::string& host);

}  // namespace paramd::server
