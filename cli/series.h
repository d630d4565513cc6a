// A series of snapshots: those named SERIES-<time in UTC>, of which only the newest are kept.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "paramd/v1/admin.pb.h"

namespace paramd::cli {

std::string NextInSeries(const std::string& series);

// The oldest of the series, so that `keep` are left. Never `latest` or the head.
std::vector<std::string> SurplusOfSeries(const v1::SnapshotList& list, const std::string& series,
                                         const std::string& latest, std::size_t keep);

}  // namespace paramd::cli
