#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>

#include "core/mutex.h"
#include "transport/host.h"
#include "transport/kind.h"
#include "transport/port.h"

namespace paramd::transport {

// Answers Open requests: makes ports, and lets a trainer's other streams join them. Thread-safe.
class PortRegistry {
 public:
  PortRegistry(std::shared_ptr<Device> device, std::set<Kind> offered)
      : device_(std::move(device)), offered_(std::move(offered)) {}

  OpenedPort Open(const v1::FrameHeader::Open& request, const HostedJob& job,
                  v1::FrameHeader::Result& result);

 private:
  OpenedPort Make(Kind kind, const v1::FrameHeader::Open& request, const HostedJob& job,
                  v1::FrameHeader::Result& result) const;
  OpenedPort Join(const std::string& token);

  const std::shared_ptr<Device> device_;
  const std::set<Kind> offered_;

  Mutex mutex_;
  std::map<std::string, std::weak_ptr<Port>> by_token_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace paramd::transport
