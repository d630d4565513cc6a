// The daemon's state as Prometheus's metrics. docs/monitoring.md lists them.
#pragma once

#include <cstdint>
#include <ctime>
#include <optional>
#include <vector>

#include "core/tiers.h"
#include "paramd/v1/admin.pb.h"
#include "prometheus/metric_family.h"
#include "server/coordinator/settings.h"
#include "transport/meter.h"

namespace paramd::server {

// Readings are taken anew for each scrape, so no metric outlives its job or trainer.
struct Readings {
  std::uint32_t shard = 0;
  bool ready = false;
  TierBytes reserved;
  TierBytes limit;
  transport::TrafficMeter* meter = nullptr;
  std::uint64_t refused_calls = 0;
  std::optional<std::time_t> certificate_expiry;
  std::optional<Seconds> grace_period;
  std::optional<v1::ClusterStatus> cluster;  // Only shard 0 sets it.
};

std::vector<prometheus::MetricFamily> ToMetrics(const Readings& readings);

}  // namespace paramd::server
