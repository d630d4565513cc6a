// The daemon's answers as text for people. Each report ends with a newline.
#pragma once

#include <string>
#include <vector>

#include "cli/plan.h"
#include "client/discovery.h"
#include "paramd/v1/admin.pb.h"

namespace paramd::cli {

// Reports each cluster, or why it does not answer. Runs, and one of several, get a heading.
std::string ReportEach(const std::vector<client::Sighting>& sightings,
                       std::string (*report)(const v1::ClusterStatus&));

std::string StatusReport(const v1::ClusterStatus& cluster);
std::string JobsReport(const v1::ClusterStatus& cluster);
std::string HistoryReport(const v1::History& history, const v1::JobStatus& job);
std::string SnapshotsReport(const v1::SnapshotList& list);
std::string PlanReport(const Plan& plan);

}  // namespace paramd::cli
