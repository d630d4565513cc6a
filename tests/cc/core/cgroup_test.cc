#include "core/cgroup.h"

#include <map>

#include "core/limits.h"
#include "tests/cc/scratch.h"

namespace paramd {
namespace {

CgroupLimits LimitsOf(const std::string& memberships,
                      const std::map<std::string, std::string>& files) {
  const test::ScratchDirectory root;
  const auto write = [&](const std::string& name, const std::string& content) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << content << '\n';
  };
  write("proc/self/cgroup", memberships);
  for (const auto& [name, content] : files) write("sys/fs/cgroup/" + name, content);
  return ReadCgroupLimits(root.path());
}

TEST(Cgroup, AContainerSeesItsLimitsAtTheTop) {
  const CgroupLimits limits =
      LimitsOf("0::/", {{"memory.max", "1073741824"}, {"cpu.max", "150000 100000"}});
  EXPECT_EQ(limits.memory_bytes, kGiB);
  EXPECT_EQ(limits.cores, 1.5);
}

TEST(Cgroup, TheTightestAncestorCountsAndSiblingsDoNot) {
  const CgroupLimits limits =
      LimitsOf("0::/pods/ours/daemon", {{"pods/memory.max", "300"},
                                        {"pods/ours/memory.max", "200"},
                                        {"pods/ours/daemon/memory.max", "max"},
                                        {"pods/other/memory.max", "100"}});
  EXPECT_EQ(limits.memory_bytes, 200);
}

TEST(Cgroup, Version1HasATreeForEachController) {
  const CgroupLimits limits = LimitsOf("4:memory:/docker/abc\n2:cpu,cpuacct:/slice\n0::/",
                                       {{"memory/memory.limit_in_bytes", "4096"},
                                        {"cpu,cpuacct/cpu.cfs_quota_us", "-1"},
                                        {"cpu,cpuacct/cpu.cfs_period_us", "100000"},
                                        {"cpu,cpuacct/slice/cpu.cfs_quota_us", "200000"},
                                        {"cpu,cpuacct/slice/cpu.cfs_period_us", "100000"}});
  EXPECT_EQ(limits.memory_bytes, 4096);
  EXPECT_EQ(limits.cores, 2);
}

TEST(Cgroup, MaxIsNoLimit) {
  const CgroupLimits limits = LimitsOf("0::/", {{"memory.max", "max"}, {"cpu.max", "max 100000"}});
  EXPECT_EQ(limits.memory_bytes, std::nullopt);
  EXPECT_EQ(limits.cores, std::nullopt);
}

}  // namespace
}  // namespace paramd
