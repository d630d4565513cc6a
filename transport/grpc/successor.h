// A coordinator whose node vanishes closes no connection, and a keepalive takes a minute to end
// one. Silence alone must not end it sooner, since a coordinator that is only slow still has the
// jobs.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "transport/grpc/channel.h"

namespace paramd::transport {

// Calls `on_replaced` once if the coordinator behind `channel` falls silent and another one answers
// at `address`. The watch ends when the result is destroyed.
std::jthread WatchForSuccessor(std::shared_ptr<grpc::Channel> channel, std::string address,
                               Credentials credentials, std::function<void()> on_replaced);

}  // namespace paramd::transport
