#include "transport/link.h"

#include "absl/strings/str_join.h"
#include "transport/grpc/channel.h"
#include "transport/grpc/grpc_link.h"
#include "transport/kind.h"
#include "transport/local/local_link.h"
#include "transport/nccl/nccl_link.h"

namespace paramd::transport {
namespace {

// Tries the transports within a host first, and then `last`.
absl::StatusOr<std::unique_ptr<Link>> ConnectFastest(const Dialer& dialer, Kind last) {
  std::vector kinds = {Kind::kShm};
  if (!dialer.device()->id().is_host()) kinds.insert(kinds.begin(), Kind::kCudaIpc);
  std::vector<std::string> reasons;
  for (const Kind kind : kinds) {
    absl::StatusOr<std::unique_ptr<Link>> link =
        ConnectLocal(dialer, kind, absl::StrJoin(reasons, "; "));
    if (link.ok() || absl::IsCancelled(link.status()) || absl::IsDeadlineExceeded(link.status())) {
      return link;
    }
    // A shard without a GPU loses nothing by shm.
    if (absl::IsUnimplemented(link.status())) continue;
    reasons.push_back(absl::StrCat("no ", NameOf(kind), ": ", link.status().message()));
  }
  return last == Kind::kNccl ? ConnectNccl(dialer)
                             : ConnectGrpc(dialer, absl::StrJoin(reasons, "; "));
}

absl::StatusOr<std::unique_ptr<Link>> ConnectBy(Kind kind, const Dialer& dialer) {
  if (kind == Kind::kGrpc) return ConnectGrpc(dialer, "");
  return kind == Kind::kNccl ? ConnectFastest(dialer, kind) : ConnectLocal(dialer, kind, "");
}

}  // namespace

absl::Status ValidateTransport(const std::string& transport, DeviceId device) {
  if (transport == "auto") return absl::OkStatus();
  ASSIGN_OR_RETURN(const Kind kind, ParseKind(transport));
  if (device.is_host() && (kind == Kind::kCudaIpc || kind == Kind::kNccl)) {
    return InvalidArgument("the transport ", transport, " needs a trainer on a GPU");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Link>> Connect(const std::string& address,
                                              const std::string& transport, const Caller& caller) {
  RETURN_IF_ERROR(ValidateTransport(transport, caller.device->id()));
  auto channel = NewChannel(address, caller.credentials);
  RETURN_IF_ERROR(Annotate(channel.status(), "cannot reach the shard at " + address));
  const std::string peer = (caller.relayed_shard ? "the relay at " : "the shard at ") + address;
  const Dialer dialer(*std::move(channel), peer, caller);
  if (transport == "auto") return ConnectFastest(dialer, Kind::kGrpc);
  absl::StatusOr<std::unique_ptr<Link>> link = ConnectBy(ParseKind(transport).value(), dialer);
  if (link.ok() || absl::IsCancelled(link.status())) return link;
  return Annotate(link.status(), "cannot use " + transport + " with " + peer);
}

}  // namespace paramd::transport
