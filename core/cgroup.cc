#include "core/cgroup.h"

#include <algorithm>
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"

namespace paramd {
namespace {

namespace fs = std::filesystem;

// Returns the numbers that a file starts with. Reading stops at "max" or -1, which mean no limit.
std::vector<std::uint64_t> NumbersIn(const fs::path& path) {
  std::ifstream file(path);
  std::vector<std::uint64_t> numbers;
  for (std::int64_t number = 0; file >> number && number > 0;) numbers.push_back(number);
  return numbers;
}

template <typename T>
void Tighten(std::optional<T>& limit, T value) {
  limit = std::min(limit.value_or(value), value);
}

void AddLimitsOf(const fs::path& group, CgroupLimits& limits) {
  for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
    for (const std::uint64_t bytes : NumbersIn(group / name)) Tighten(limits.memory_bytes, bytes);
  }
  std::vector<std::uint64_t> quota_and_period;
  for (const char* name : {"cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"}) {
    std::ranges::copy(NumbersIn(group / name), std::back_inserter(quota_and_period));
  }
  if (quota_and_period.size() == 2) {
    Tighten(limits.cores,
            static_cast<double>(quota_and_period[0]) / static_cast<double>(quota_and_period[1]));
  }
}

}  // namespace

CgroupLimits ReadCgroupLimits(const fs::path& root) {
  CgroupLimits limits;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    // A line is "ID:CONTROLLERS:PATH". Version 2 names no controllers.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    // A container may have its own group mounted at the top, whatever the path says.
    fs::path group = root / "sys/fs/cgroup" / fields[1];
    AddLimitsOf(group, limits);
    for (const fs::path& name : fs::path(fields[2]).relative_path()) {
      AddLimitsOf(group /= name, limits);
    }
  }
  return limits;
}

}  // namespace paramd
