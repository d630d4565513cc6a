#include "server/rpc/peer_source.h"

#include "core/status.h"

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

OpenSource PeerSources(OpenLink open) {
  return [open = std::move(open)](
             const v1::Command::Source& source,
             transport::Caller caller) -> absl::StatusOr<std::unique_ptr<Source>> {
    ASSIGN_OR_RETURN(std::unique_ptr<transport::Link> link, open(source, std::move(caller)));
    return std::make_unique<PeerSource>(std::move(link));
  };
}

}  // namespace paramd::server
