// The daemon's answers as text for people. Each report ends with a newline.
#pragma once

#include <string>

#include "cli/plan.h"
#include "paramd/v1/admin.pb.h"

namespace paramd::cli {

std::string StatusReport(const v1::ClusterStatus& cluster);
std::string JobsReport(const v1::ClusterStatus& cluster);
std::string HistoryReport(const v1::History& history);
std::string SnapshotsReport(const v1::SnapshotList& list);
std::string PlanReport(const Plan& plan);

}  // namespace paramd::cli
