#include "server/monitoring/exporter.h"

#include <exception>

#include "absl/strings/strip.h"
#include "server/rpc/listening.h"

namespace paramd::server {
namespace {

class Source final : public prometheus::Collectable {
 public:
  explicit Source(std::function<Readings()> read) : read_(std::move(read)) {}
  std::vector<prometheus::MetricFamily> Collect() const override { return ToMetrics(read_()); }

 private:
  const std::function<Readings()> read_;
};

// To gRPC, [::] means both IP versions. CivetWeb writes that as "+PORT".
std::string InCivetWebsTerms(absl::string_view address) {
  return absl::ConsumePrefix(&address, "[::]:") ? "+" + std::string(address) : std::string(address);
}

}  // namespace

Exporter::Exporter(const std::string& address, std::function<Readings()> read)
    : source_(std::make_shared<Source>(std::move(read))),
      // An idle connection occupies a thread, so it does not get to stay.
      exposer_(std::vector<std::string>{"listening_ports", InCivetWebsTerms(address), "num_threads",
                                        "4", "request_timeout_ms", "5000"}) {
  exposer_.RegisterCollectable(source_);
}

absl::StatusOr<std::unique_ptr<Exporter>> Exporter::Listen(const std::string& address,
                                                           std::function<Readings()> read) {
  try {
    return std::unique_ptr<Exporter>(new Exporter(address, std::move(read)));
  } catch (const std::exception&) {
    return CannotListen(address);
  }
}

}  // namespace paramd::server
