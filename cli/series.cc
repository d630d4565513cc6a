#include "cli/series.h"

#include <algorithm>

#include "absl/time/clock.h"

namespace paramd::cli {
namespace {

constexpr const char* kSeriesTime = "%Y-%m-%dT%H.%M.%E3SZ";

std::string NameAt(const std::string& series, absl::Time time) {
  return series + "-" + absl::FormatTime(kSeriesTime, time, absl::UTCTimeZone());
}

bool IsInSeries(const std::string& name, const std::string& series) {
  absl::Time time;
  return name.starts_with(series + "-") &&
         absl::ParseTime(kSeriesTime, name.substr(series.size() + 1), &time, nullptr) &&
         name == NameAt(series, time);
}

}  // namespace

std::string NextInSeries(const std::string& series) { return NameAt(series, absl::Now()); }

std::vector<std::string> SurplusOfSeries(const v1::SnapshotList& list, const std::string& series,
                                         const std::string& latest, std::size_t keep) {
  std::vector<std::string> older;
  for (const v1::SnapshotInfo& snapshot : list.snapshots()) {
    const std::string& name = snapshot.name();
    if (name != latest && IsInSeries(name, series)) older.push_back(name);
  }
  std::ranges::sort(older);
  older.resize(older.size() - std::min(older.size(), keep - 1));
  std::erase(older, list.head());
  return older;
}

}  // namespace paramd::cli
