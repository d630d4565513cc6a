// The daemon's state as Prometheus's metrics. docs/monitoring.md lists them.
#pragma once

#include <cstdint>
#include <ctime>
#include <optional>
#include <vector>

#include "core/tiers.h"
#include "paramd/v1/admin.pb.h"
#include "prometheus/metric_family.h"
#include "transport/meter.h"

namespace paramd::server {

// Taken anew for each scrape, so nothing outlives the job or trainer that it describes.
struct Readings {
  std::uint32_t shard = 0;
  bool ready = false;
  TierBytes reserved;
  TierBytes limit;
  transport::Meter* meter = nullptr;
  std::uint64_t refused_calls = 0;
  std::optional<std::time_t> certificate_expiry;
  std::optional<v1::ClusterStatus> cluster;  // On shard 0.
};

std::vector<prometheus::MetricFamily> ToMetrics(const Readings& readings);

}  // namespace paramd::server
