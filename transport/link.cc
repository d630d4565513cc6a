#include "transport/link.h"

#include "absl/strings/str_join.h"
#include "transport/cuda_ipc/ipc_link.h"
#include "transport/grpc/channel.h"
#include "transport/grpc/grpc_link.h"
#include "transport/kind.h"
#include "transport/nccl/nccl_link.h"
#include "transport/shm/shm_link.h"

namespace paramd::transport {
namespace {

absl::StatusOr<std::unique_ptr<Link>> ConnectBy(Kind kind, const Dialer& dialer) {
  switch (kind) {
    case Kind::kShm:
      return ConnectShm(dialer);
    case Kind::kCudaIpc:
      return ConnectCudaIpc(dialer);
    case Kind::kNccl:
      return ConnectNccl(dialer);
    case Kind::kGrpc:
      break;
  }
  return ConnectGrpc(dialer, "");
}

// shm is tried first. A shard offers it only if its weights are in host memory, and then one DMA
// from the mapping beats two copies through a GPU ring.
absl::StatusOr<std::unique_ptr<Link>> ConnectFastest(const Dialer& dialer) {
  std::vector kinds = {Kind::kShm};
  if (!dialer.device()->id().is_host()) kinds.push_back(Kind::kCudaIpc);
  std::vector<std::string> reasons;
  for (const Kind kind : kinds) {
    absl::StatusOr<std::unique_ptr<Link>> link = ConnectBy(kind, dialer);
    if (link.ok() || absl::IsCancelled(link.status()) || absl::IsDeadlineExceeded(link.status())) {
      return link;
    }
    reasons.push_back(absl::StrCat("no ", NameOf(kind), ": ", link.status().message()));
  }
  return ConnectGrpc(dialer, absl::StrJoin(reasons, "; "));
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
  const Dialer dialer(*std::move(channel), "the shard at " + address, caller);
  if (transport == "auto") return ConnectFastest(dialer);
  absl::StatusOr<std::unique_ptr<Link>> link = ConnectBy(ParseKind(transport).value(), dialer);
  if (link.ok() || absl::IsCancelled(link.status())) return link;
  return Annotate(link.status(), "cannot use " + transport + " with the shard at " + address);
}

}  // namespace paramd::transport
