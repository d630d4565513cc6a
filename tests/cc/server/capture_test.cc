#include "server/shard/capture.h"

#include <algorithm>
#include <future>
#include <random>

#include "core/host_device.h"
#include "tests/cc/expect.h"

namespace paramd::server {
namespace {

constexpr std::size_t kBlock = Capture::kBlockBytes;
constexpr std::size_t kBytes = (4 * kBlock) + 12;

// One array, which an update overwrites with zeros as soon as it may.
class CaptureTest : public testing::Test {
 protected:
  CaptureTest() {
    std::ranges::generate(live_, [random = std::minstd_rand(1)]() mutable {
      return static_cast<std::byte>(random());
    });
    original_ = live_;
  }

  void Update() {
    capture_.Preserve();
    std::ranges::fill(live_, std::byte{0});
  }

  absl::Status WriteUntil(std::size_t end) {
    const std::size_t begin = std::exchange(written_, end);
    return capture_.Read(0, begin, std::span(saved_).subspan(begin, end - begin));
  }

  std::vector<std::byte> live_ = std::vector<std::byte>(kBytes);
  std::vector<std::byte> saved_ = std::vector<std::byte>(kBytes);
  std::vector<std::byte> original_;
  std::size_t written_ = 0;
  std::shared_ptr<Budget> budget_ = std::make_shared<Budget>();
  Capture capture_{NewHostDevice(), nullptr, {View::OfHost(std::span(live_))}, 1, budget_};
};

TEST_F(CaptureTest, OnlyWhatTheDiskHasNotReachedIsCopied) {
  budget_->set_limit(kGiB);
  ASSERT_OK(WriteUntil((2 * kBlock) + 5));
  EXPECT_EQ(budget_->used(), 0);
  Update();
  EXPECT_EQ(budget_->used() / kBlock, 2);
  ASSERT_OK(WriteUntil(kBytes));
  EXPECT_TRUE(saved_ == original_);
  EXPECT_EQ(budget_->used(), 0);
}

TEST_F(CaptureTest, PastTheBudgetTheUpdateWaitsForTheWriter) {
  budget_->set_limit(2 * kBlock);
  std::future<void> update = std::async(std::launch::async, [&] { Update(); });
  for (std::size_t end = kBlock / 2; end < 3 * kBlock; end += kBlock / 2) {
    EXPECT_OK(WriteUntil(end));
    EXPECT_EQ(update.wait_for(std::chrono::milliseconds(10)), std::future_status::timeout);
    EXPECT_LE(budget_->used(), 2 * kBlock);
  }
  EXPECT_OK(WriteUntil(3 * kBlock));
  update.get();
  ASSERT_OK(WriteUntil(kBytes));
  EXPECT_TRUE(saved_ == original_);
}

TEST_F(CaptureTest, GivingUpFreesTheUpdateAndTheCopies) {
  budget_->set_limit(kBlock);
  std::future<void> update = std::async(std::launch::async, [&] { Update(); });
  capture_.End(absl::DeadlineExceededError("too slow"));
  update.get();
  EXPECT_EQ(budget_->used(), 0);
  EXPECT_EQ(WriteUntil(1), absl::DeadlineExceededError("too slow"));
}

}  // namespace
}  // namespace paramd::server
