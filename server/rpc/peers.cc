#include "server/rpc/peers.h"

#include "core/status.h"
#include "server/log.h"
#include "transport/kind.h"

namespace paramd::server {
namespace {

class PeerSource final : public Source {
 public:
  explicit PeerSource(std::unique_ptr<transport::Link> link) : link_(std::move(link)) {}

  transport::Completion Gather(const v1::Stamp& stamp, v1::Part part,
                               std::vector<transport::Transfer> into) override {
    return link_->Gather(stamp, part, std::move(into), Event());
  }

 private:
  const std::unique_ptr<transport::Link> link_;
};

}  // namespace

OpenLink PeerLinks(std::string coordinator, std::function<transport::Credentials()> credentials,
                   bool tries_nccl) {
  return [coordinator = std::move(coordinator), credentials = std::move(credentials), tries_nccl](
             const v1::Command::Source& daemon, transport::Caller caller) {
    caller.credentials = credentials();
    // The address by which this daemon has joined is known to reach shard 0.
    const std::string& address =
        daemon.member() == 0 && !coordinator.empty() ? coordinator : daemon.address();
    if (tries_nccl) {
      auto link = transport::Connect(address, NameOf(transport::Kind::kNccl), caller);
      if (link.ok()) return link;
      Log({Severity::kWarning, absl::StrCat("relaying by grpc: ", link.status().message())});
    }
    return transport::Connect(address, NameOf(transport::Kind::kGrpc), caller);
  };
}

OpenSource PeerSources(OpenLink open) {
  return [open = std::move(open)](
             const v1::Command::Source& source,
             transport::Caller caller) -> absl::StatusOr<std::unique_ptr<Source>> {
    ASSIGN_OR_RETURN(std::unique_ptr<transport::Link> link, open(source, std::move(caller)));
    return std::make_unique<PeerSource>(std::move(link));
  };
}

}  // namespace paramd::server
