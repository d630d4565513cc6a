#include "cli/display/figures.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace paramd::cli {

std::string FormatCount(std::uint64_t count) {
  return count < 1000 ? absl::StrCat(count) : FormatRate(static_cast<double>(count));
}

std::string FormatNumber(double value, int digits) {
  return std::isnan(value) ? "nan" : absl::StrFormat("%.*g", digits, value);
}

std::string FormatSeconds(double seconds) {
  if (!(seconds > 0)) return "0 s";
  if (seconds < 0.0009995) return absl::StrFormat("%.0f us", seconds * 1e6);
  if (seconds < 0.9995) return FormatNumber(seconds * 1e3, 3) + " ms";
  if (seconds < 59.95) return FormatNumber(seconds, 3) + " s";
  if (seconds > 1e9) return "decades";
  const std::int64_t whole = std::llround(seconds);
  if (whole < 3600) return absl::StrFormat("%d min %d s", whole / 60, whole % 60);
  if (whole < 86400) return absl::StrFormat("%d h %d min", whole / 3600, whole / 60 % 60);
  return absl::StrFormat("%d d %d h", whole / 86400, whole / 3600 % 24);
}

std::string FormatRate(double per_second) {
  constexpr std::array kUnits = {"K", "M", "B", "T"};
  if (!(per_second >= 999.5)) return FormatNumber(per_second, 3);
  double value = per_second / 1000;
  std::size_t unit = 0;
  for (; value >= 999.95 && unit + 1 < kUnits.size(); ++unit) value /= 1000;
  return absl::StrFormat("%.1f%s", value, kUnits.at(unit));
}

std::string FormatStep(const v1::JobStatus& job) {
  const std::uint64_t final_step = job.last().final_step();
  if (final_step == 0 || final_step < job.step()) return absl::StrCat(job.step());
  return absl::StrCat(job.step(), " of ", final_step);
}

std::string FormatTransports(const v1::TrainerStatus& trainer) {
  std::vector<std::string> names;
  for (const v1::Route& route : trainer.routes()) names.push_back(route.transport());
  if (std::ranges::adjacent_find(names, std::not_equal_to()) == names.end()) names.resize(1);
  return absl::StrJoin(names, ", ");
}

StepShares::StepShares(const v1::StepTime& time)
    : shares{time.computing(), time.waiting_for_weights(), time.sending_gradients(),
             time.waiting_for_others(), time.updating()} {
  for (double& part : shares) part = std::isfinite(part) ? std::max(part, 0.0) : 0;
  seconds = std::accumulate(shares.begin(), shares.end(), 0.0);
  for (double& part : shares) part = seconds > 0 ? part / seconds : 0;
}

std::string FormatShare(double share) { return absl::StrFormat("%.0f%%", 100 * share); }

}  // namespace paramd::cli
