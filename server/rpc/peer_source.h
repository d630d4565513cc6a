#pragma once

#include "server/shard/puller.h"
#include "server/shard/relays.h"

namespace paramd::server {

// Returns a way to read other daemons' copies over the links that `open` makes.
OpenSource PeerSources(OpenLink open);

}  // namespace paramd::server
