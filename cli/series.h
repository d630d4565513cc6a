// A series of snapshots: those named SERIES-<time in UTC>, of which only the newest are kept.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "paramd/v1/admin.pb.h"

namespace paramd::cli {

std::string NextInSeries(const std::string& series);

// Returns the oldest snapshots of the series, whose deletion leaves `keep`. `latest` and the head
// are never among them.
std::vector<std::string> SurplusOfSeries(const v1::SnapshotList& list, const std::string& series,
                                         const std::string& latest, std::size_t keep);

}  // namespace paramd::cli
