#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/monitoring/metrics.h"
#include "server/rpc/listener.h"

struct MHD_Daemon;

namespace paramd::server {

// Serves /metrics over plain HTTP. prometheus-cpp's own server is not used, since Debian builds it
// without IPv6.
class Exporter {
 public:
  using Read = std::function<Readings()>;

  // `read` is called on the exporter's thread, until the exporter is destroyed.
  static absl::StatusOr<std::unique_ptr<Exporter>> Listen(const std::string& address, Read read);
  Exporter(const Exporter&) = delete;
  Exporter& operator=(const Exporter&) = delete;
  ~Exporter();

  int port() const { return listener_->port(); }

 private:
  explicit Exporter(Read read) : read_(std::move(read)) {}

  Read read_;
  MHD_Daemon* server_ = nullptr;
  std::unique_ptr<Listener> listener_;
};

}  // namespace paramd::server
