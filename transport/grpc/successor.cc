#include "transport/grpc/successor.h"

#include <chrono>
#include <optional>

#include "core/periodic.h"
#include "grpcpp/channel.h"
#include "paramd/v1/coordinator.grpc.pb.h"

namespace paramd::transport {
namespace {

// It is both the pause between two questions and the time that each may take.
constexpr std::chrono::seconds kWatchInterval(1);

// A refusal counts as id 0, since it shows that the coordinator is there.
std::optional<std::uint64_t> Identify(const std::shared_ptr<grpc::Channel>& channel,
                                      const std::stop_token& stop) {
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + kWatchInterval);
  const std::stop_callback cancel(stop, [&] { context.TryCancel(); });
  v1::Identity identity;
  const absl::Status status =
      FromGrpc(v1::Coordinator::Stub(channel).Identify(&context, {}, &identity));
  if (status.ok() || IsRefusal(status) || absl::IsUnimplemented(status)) return identity.id();
  return std::nullopt;
}

}  // namespace

std::jthread WatchForSuccessor(std::shared_ptr<grpc::Channel> channel, std::string address,
                               Credentials credentials, std::function<void()> on_replaced) {
  return std::jthread([channel = std::move(channel), address = std::move(address),
                       credentials = std::move(credentials),
                       on_replaced = std::move(on_replaced)](const std::stop_token& stop) {
    std::uint64_t known = 0;
    do {
      if (const std::optional<std::uint64_t> id = Identify(channel, stop)) {
        if (known == 0) known = *id;
        continue;
      }
      // A new channel looks the name up again.
      const absl::StatusOr<std::shared_ptr<grpc::Channel>> fresh = NewChannel(address, credentials);
      const std::uint64_t found = fresh.ok() ? Identify(*fresh, stop).value_or(0) : 0;
      if (found == 0 || found == known) continue;
      // The first question may have been lost to a mere stall of the same coordinator.
      if (known != 0 || !Identify(channel, stop)) return on_replaced();
    } while (SleepUnlessStopped(kWatchInterval, stop));
  });
}

}  // namespace paramd::transport
