#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "core/mutex.h"
#include "transport/backend.h"
#include "transport/kind.h"
#include "transport/meter.h"
#include "transport/port.h"

namespace paramd::transport {

// Answers Open requests: makes ports, and lets a trainer's other streams join them. Thread-safe.
class PortRegistry {
 public:
  // grpc is always offered, even if `offered` lacks it. Without a `socket_dir`, the sockets that
  // hand over memory are abstract.
  PortRegistry(std::shared_ptr<Device> device, std::set<Kind> offered,
               std::filesystem::path socket_dir = {})
      : device_(std::move(device)),
        offered_(std::move(offered)),
        socket_dir_(std::move(socket_dir)) {}

  OpenedPort Open(const v1::FrameHeader::Open& request, const JobBackend& job,
                  v1::FrameHeader::Result& result);

  TrafficMeter& meter() { return meter_; }

 private:
  OpenedPort Make(Kind kind, const v1::FrameHeader::Open& request, const JobBackend& job,
                  v1::FrameHeader::Result& result) const;
  OpenedPort Join(const std::string& token);

  const std::shared_ptr<Device> device_;
  const std::set<Kind> offered_;
  const std::filesystem::path socket_dir_;
  TrafficMeter meter_;

  Mutex mutex_;
  std::map<std::string, std::weak_ptr<Port>> by_token_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace paramd::transport
