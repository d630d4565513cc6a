#include "transport/port_registry.h"

#include "core/text.h"

namespace paramd::transport {

OpenedPort PortRegistry::Open(const v1::FrameHeader::Open& request, const JobBackend& job,
                              v1::FrameHeader::Result& result) {
  if (!request.join().empty()) return Join(request.join());
  ASSIGN_OR_RETURN(const Kind kind, ParseKind(request.transport()));
  ASSIGN_OR_RETURN(std::shared_ptr<Port> port, Make(kind, request, job, result));
  port->kind = kind;
  if (kind == Kind::kGrpc) return port;
  result.set_join_token(RandomHex() + RandomHex());
  const MutexLock lock(mutex_);
  std::erase_if(by_token_, [](const auto& entry) { return entry.second.expired(); });
  by_token_[result.join_token()] = port;
  return port;
}

OpenedPort PortRegistry::Make(Kind kind, const v1::FrameHeader::Open& request,
                              const JobBackend& job, v1::FrameHeader::Result& result) const {
  if (kind == Kind::kGrpc) return OpenGrpcPort(device_);
  auto* const gpu = dynamic_cast<Gpu*>(device_.get());
  if (kind != Kind::kShm && gpu == nullptr) return absl::UnimplementedError("the shard has no GPU");
  if (!offered_.contains(kind)) {
    return FailedPrecondition("the shard's --transports leaves out ", NameOf(kind));
  }
  if (kind == Kind::kNccl) return OpenNcclPort(*gpu, result);
  return OpenLocalPort(kind, *device_, job.weights(), request.slot_bytes(), socket_dir_, result);
}

OpenedPort PortRegistry::Join(const std::string& token) {
  const MutexLock lock(mutex_);
  const auto found = by_token_.find(token);
  std::shared_ptr<Port> port = found == by_token_.end() ? nullptr : found->second.lock();
  if (!port) return NotFound("no open stream has that token");
  return port;
}

}  // namespace paramd::transport
