#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <ctime>
#include <latch>
#include <thread>
#include <vector>

#include "kernels/cpu/blocks.h"
#include "kernels/cpu/optimizer.h"
#include "kernels/cpu/thread_pool.h"
#include "tests/cc/kernels/fixture.h"

namespace paramd::kernels::cpu {
namespace {

struct Span {
  std::size_t start;
  std::size_t count;
};

// How often ForEachRange visits each element of segments with these sizes.
std::vector<int> Visits(const std::vector<std::size_t>& counts, ThreadPool& pool) {
  std::vector<Span> spans;
  std::size_t total = 0;
  for (const std::size_t count : counts) {
    spans.push_back({total, count});
    total += count;
  }
  std::vector<int> visits(total);
  ForEachRange<Span>(spans, pool, [&](std::size_t, const Span& span, auto begin, auto end) {
    for (std::size_t i = begin; i < end; ++i) ++visits.at(span.start + i);
  });
  return visits;
}

TEST(ThreadPoolTest, EveryThreadHelps) {
  ThreadPool pool(4);
  std::latch all_arrived(4);
  std::atomic<int> calls = 0;
  pool.Share(100, [&] {
    all_arrived.arrive_and_wait();
    ++calls;
  });
  EXPECT_EQ(calls, 4);
}

TEST(ThreadPoolTest, ACallerDoesNotWaitForWorkersThatAreBusyElsewhere) {
  ThreadPool pool(2);
  std::latch occupied(3);
  std::latch released(1);
  const std::jthread other([&] {
    pool.Share(1, [&] {
      occupied.count_down();
      released.wait();
    });
  });
  occupied.arrive_and_wait();
  int calls = 0;
  pool.Share(1, [&] { ++calls; });
  released.count_down();
  EXPECT_EQ(calls, 1);
}

TEST(ThreadPoolTest, IdleWorkersUseNoCpu) {
  ThreadPool pool(4);
  pool.Share(3, [] {});
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 20);
}

TEST(BlocksTest, EveryElementIsVisitedOnce) {
  ThreadPool pool(3);
  EXPECT_THAT(
      Visits({0, kBlockElements, 0, 1, kBlockElements - 65, 0, 9 * kBlockElements + 1, 7, 0}, pool),
      testing::Each(1));
  EXPECT_THAT(Visits(std::vector<std::size_t>(50'000, 3), pool), testing::Each(1));
}

TEST(BlocksTest, SeveralCallersShareOnePool) {
  ThreadPool pool(3);
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      for (int launch = 0; launch < 20; ++launch) {
        EXPECT_THAT(Visits(std::vector<std::size_t>(20'000, 1), pool), testing::Each(1));
      }
    });
  }
}

TEST(BlocksTest, ASmallLaunchStaysOnTheCaller) {
  ThreadPool pool(3);
  const std::vector<Span> spans = {{0, kBlocksPerThread * kBlockElements}};
  const std::thread::id caller = std::this_thread::get_id();
  ForEachRange<Span>(spans, pool, [&](auto&&...) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));  // Time for a worker to wake.
    EXPECT_EQ(std::this_thread::get_id(), caller);
  });
}

TEST(BlocksTest, ThreadsAreNumberedBelowTheLimitAndNeverShareANumber) {
  ThreadPool pool(4);
  const std::vector<Span> spans = {{0, 8 * kBlocksPerThread * kBlockElements}};
  std::vector<std::atomic<int>> users(2);
  ShareRanges<Span>(spans, pool, users.size(), [&](std::size_t worker, auto&&...) {
    ASSERT_LT(worker, users.size());
    EXPECT_EQ(++users[worker], 1);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    --users[worker];
  });
}

TEST(BlocksTest, ASumOfSquaresDoesNotDependOnTheThreadCount) {
  const Array values = Array::Random(FloatType::kF32, kThreadedCount, 1);
  std::vector<NormSegment> segments;
  for (std::size_t count = values.count(); count > 0; count = count * 3 / 4) {
    segments.push_back({values.floats(), count});
  }
  const auto sum_on = [&](int threads) {
    ThreadPool pool(threads);
    std::vector<double> workspace(MeasureWorkspace(segments));
    Measure(segments, {}, workspace, pool);
    return workspace;
  };
  for (const int threads : {2, 3, 8}) EXPECT_EQ(sum_on(threads), sum_on(1));
}

}  // namespace
}  // namespace paramd::kernels::cpu
