#include "core/cuda/numa.h"

#include <gtest/gtest.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace paramd::test {
namespace {

int Policy() {
  int policy = -1;
  syscall(SYS_get_mempolicy, &policy, nullptr, 0L, nullptr, 0L);
  return policy;
}

bool SetPolicy(int policy) { return syscall(SYS_set_mempolicy, policy, nullptr, 0L) == 0; }

TEST(NearGpu, PrefersItsNodeForAWhileUnlessTheUserHasChosen) {
  if (!SetPolicy(MPOL_LOCAL)) GTEST_SKIP() << "this process may not choose a NUMA policy";
  {
    const cuda::NearGpu near(1);
    EXPECT_EQ(Policy(), MPOL_LOCAL);
  }
  EXPECT_EQ(Policy(), MPOL_LOCAL);
  ASSERT_TRUE(SetPolicy(MPOL_DEFAULT));
  {
    const cuda::NearGpu near(1);
    EXPECT_EQ(Policy(), MPOL_PREFERRED);
  }
  EXPECT_EQ(Policy(), MPOL_DEFAULT);
}

}  // namespace
}  // namespace paramd::test
