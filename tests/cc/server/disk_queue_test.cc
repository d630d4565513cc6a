#include "server/coordinator/disk_queue.h"

#include "tests/cc/expect.h"

namespace paramd::server {
namespace {

class DiskQueueTest : public testing::Test, private Effects {
 protected:
  void Add(const std::string& job) {
    queue_.Add({.job = job, .done = [this, job] { done_.push_back(job); }}, Seconds(0));
  }

  DiskQueue queue_{*this};
  std::uint64_t started_ = 0;
  std::vector<std::string> done_;

 private:
  void UseDisk(std::uint64_t id, std::function<void(const snapshot::Store&)> /*work*/) override {
    started_ = id;
  }

  void SendToTrainer(PeerId /*trainer*/, const v1::CoordinatorMessage& /*message*/) override {}
  void SendToShard(std::uint32_t /*shard*/, const v1::Command& /*command*/) override {}
  void CutOffShard(std::uint32_t /*shard*/) override {}
  void CatalogEpoch(std::uint64_t /*number*/) override {}
  void CatalogSize(const v1::ClusterSize& /*size*/) override {}
  void CatalogJob(const v1::CatalogEntry& /*entry*/) override {}
  void CatalogStep(const std::string& /*job*/, const v1::StepOutcome& /*outcome*/) override {}
  void ForgetJob(const std::string& /*job*/) override {}
  void Log(const LogEntry& /*entry*/) override {}
};

TEST_F(DiskQueueTest, SlowWorkHoldsUpOnlyItsOwnJobAndAScan) {
  for (const char* job : {"slow", "slow", "other", "", "late"}) Add(job);
  EXPECT_EQ(started_, 2);
  queue_.OnDone(2, Seconds(100));
  EXPECT_EQ(started_, 2);
  EXPECT_TRUE(queue_.IsStuckSince("slow", Seconds(50)));
  EXPECT_TRUE(queue_.IsStuckSince("late", Seconds(50)));
  EXPECT_FALSE(queue_.IsStuckSince("other", Seconds(50)));
  for (const std::uint64_t id : {1, 3, 4, 5}) {
    EXPECT_EQ(started_, std::max<std::uint64_t>(id, 2));
    queue_.OnDone(id, Seconds(100));
  }
  EXPECT_THAT(done_, testing::ElementsAre("other", "slow", "slow", "", "late"));
}

}  // namespace
}  // namespace paramd::server
