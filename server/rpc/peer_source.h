#pragma once

#include <memory>
#include <string>

#include "server/shard/puller.h"

namespace paramd::server {

// Connects to the copy that `caller` names, on the daemon at `address`, as a trainer would.
absl::StatusOr<std::unique_ptr<Source>> OpenPeerSource(const std::string& address,
                                                       const transport::Caller& caller);

}  // namespace paramd::server
