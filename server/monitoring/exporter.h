#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "prometheus/exposer.h"
#include "server/monitoring/metrics.h"

namespace paramd::server {

// Serves /metrics over plain HTTP.
class Exporter {
 public:
  // `read` is called on the exporter's threads, for as long as it lives.
  static absl::StatusOr<std::unique_ptr<Exporter>> Listen(const std::string& address,
                                                          std::function<Readings()> read);

  int port() const { return exposer_.GetListeningPorts().front(); }

 private:
  Exporter(const std::string& address, std::function<Readings()> read);

  std::shared_ptr<prometheus::Collectable> source_;
  prometheus::Exposer exposer_;
};

}  // namespace paramd::server
