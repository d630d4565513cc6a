// How a daemon reaches the copies of others.
#pragma once

#include <functional>
#include <string>

#include "server/shard/puller.h"
#include "server/shard/relays.h"

namespace paramd::server {

// Links are by gRPC, or with `tries_nccl` by NCCL if that can be had. `coordinator` is the address
// by which this daemon has joined, and is empty for shard 0.
OpenLink PeerLinks(std::string coordinator, std::function<transport::Credentials()> credentials,
                   bool tries_nccl);

// Returns a way to read other daemons' copies over the links that `open` makes.
OpenSource PeerSources(OpenLink open);

}  // namespace paramd::server
