#include "transport/link.h"

#include "core/status.h"
#include "core/text.h"
#include "transport/grpc/grpc_link.h"
#include "transport/shm/shm_link.h"

namespace paramd::transport {

absl::Status ValidateTransport(const std::string& transport) {
  if (transport == "auto" || transport == "grpc" || transport == "shm") return absl::OkStatus();
  return InvalidArgument("the transport ", Quoted(transport), " is not one of auto, grpc and shm");
}

absl::StatusOr<std::unique_ptr<Link>> Connect(const std::string& address, const v1::Stamp& stamp,
                                              const std::string& transport, const Await& await) {
  RETURN_IF_ERROR(ValidateTransport(transport));
  ASSIGN_OR_RETURN(Pipes pipes, OpenPipes(address, stamp, await));
  v1::Route route;
  route.set_transport("grpc");
  if (transport != "grpc") {
    absl::StatusOr<std::unique_ptr<Link>> link = ConnectShm(pipes, stamp, await);
    if (link.ok() || absl::IsCancelled(link.status())) return link;
    if (transport == "shm") {
      return Annotate(link.status(), "cannot use shm with the shard at " + address);
    }
    route.set_fallback_reason(std::string(link.status().message()));
    RETURN_IF_ERROR(Open(*pipes.up, stamp, "grpc", await).status());
  }
  return std::make_unique<GrpcLink>(std::move(pipes), std::move(route));
}

}  // namespace paramd::transport
