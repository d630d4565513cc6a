// What every Device must do.
#include "tests/cc/device.h"

#include <fcntl.h>

#include <cstring>

#include "core/host_device.h"
#include "core/limits.h"
#include "core/stager.h"
#include "tests/cc/device/emulated.h"
#include "tests/cc/expect.h"

namespace paramd::test {
namespace {

using absl::StatusCode;
using kernels::FloatType;

TEST(Streams, WaitForOneAnother) {
  const Buffer source = OnDevice({7});
  const Buffer middle = OnDevice({0});
  const Buffer target = OnDevice({0});
  const std::unique_ptr<Stream> producer = TestDevice()->NewStream();
  const std::unique_ptr<Stream> consumer = TestDevice()->NewStream();
  producer->Copy(middle.view, source.view);
  consumer->WaitFor(producer->Record());
  consumer->Copy(target.view, middle.view);
  ASSERT_OK(consumer->Record().Wait());
  EXPECT_EQ(ValuesOf(target)[0], 7);
}

TEST(Streams, WaitForTheHostsAndTheHostsForThem) {
  const std::unique_ptr<Stream> host = NewHostDevice()->NewStream();
  const std::unique_ptr<Stream> stream = TestDevice()->NewStream();
  const std::array buffers = {Share({7}), Share({0}), OnDevice({0}), Share({0}), Share({0})};
  host->Copy(buffers[1].view, buffers[0].view);
  stream->WaitFor(host->Record());
  stream->Copy(buffers[2].view, buffers[1].view);
  stream->Copy(buffers[3].view, buffers[2].view);
  host->WaitFor(stream->Record());
  host->Copy(buffers[4].view, buffers[3].view);
  ASSERT_OK(host->Record().Wait());
  EXPECT_EQ(Floats(buffers[4])[0], 7);
}

TEST(Streams, ClearOnlyTheGivenBytes) {
  const Buffer memory = OnDevice({1, 2, 3, 4});
  const std::unique_ptr<Stream> stream = TestDevice()->NewStream();
  stream->Clear(memory.view.Slice(4, 8));
  stream->Clear(memory.view.Slice(0, 0));
  ASSERT_OK(stream->Record().Wait());
  EXPECT_THAT(ValuesOf(memory), testing::ElementsAre(1, 0, 0, 4));
}

TEST(Sums, ThatOneCallRepeatsAreAddedInOrder) {
  constexpr std::size_t kCount = 1000;
  const Buffer sums = OnDevice(std::vector<float>(3 * kCount, 5));
  std::vector<Buffer> gradients;
  std::vector<kernels::AccumulateSegment> segments;
  std::vector<float> expected(3 * kCount, 5);
  // These round differently in another order. There are more than one pass over a sum can take.
  for (int term = 0; term < 19; ++term) {
    const std::vector<float> values = Ramp(3 * kCount, term % 3 == 0 ? 1e4F : 0.37F);
    gradients.push_back(OnDevice(values));
    for (std::size_t at = 0; at < (term == 4 ? 2 : 3) * kCount; at += kCount) {
      const bool first = term == 1 && at == 0;
      segments.push_back({gradients.back().view.KernelArgument<float>() + at, FloatType::kF32,
                          sums.view.KernelArgument<float>() + at, kCount, first});
      for (std::size_t i = at; i < at + kCount; ++i)
        expected[i] = values[i] + (first ? 0 : expected[i]);
    }
  }
  const std::unique_ptr<Stream> stream = TestDevice()->NewStream();
  stream->Accumulate(segments);
  ASSERT_OK(stream->Record().Wait());
  EXPECT_TRUE(ValuesOf(sums) == expected);
}

TEST(Journals, HaveOneLaneForASmallJobAndStaySmallForALargeOne) {
  EXPECT_EQ(TestDevice()->JournalLanes(0), 1);
  EXPECT_EQ(TestDevice()->JournalLanes(100'000), 1);
  EXPECT_LE(TestDevice()->JournalLanes(std::uint64_t{1} << 36) * kernels::kLaneBytes, 32 * kMiB);
}

TEST(Arenas, StartAsZerosInEitherTierAndKernelsReachThem) {
  for (const Tier tier : {Tier::kDevice, Tier::kPinnedHost}) {
    for (const std::size_t count : {0, 1001}) {
      const Arena arena = TestDevice()->AllocateArena(4 * count, tier, /*exportable=*/true).value();
      EXPECT_OK(arena.export_fd);
      const Buffer gradient = OnDevice(Ramp(count));
      const std::unique_ptr<Stream> stream = TestDevice()->NewStream();
      stream->Accumulate({{gradient.view.KernelArgument(), FloatType::kF32,
                           arena.memory.view.KernelArgument<float>(), count, /*first=*/false}});
      ASSERT_OK(stream->Record().Wait());
      EXPECT_EQ(ValuesOf(arena.memory), Ramp(count));
    }
  }
}

TEST(Arenas, LastThroughSeveralOwnersWhileADescriptorIsHeld) {
  for (const Tier tier : {Tier::kDevice, Tier::kPinnedHost}) {
    for (const std::size_t count : {0, 1001, 600'000}) {
      Arena arena = TestDevice()->AllocateArena(4 * count, tier, /*exportable=*/true).value();
      ASSERT_OK(CopyNow(*TestDevice()->NewStream(), arena.memory.view, Share(Ramp(count)).view));
      for (int owner = 0; owner < 2; ++owner) {
        ASSERT_OK(arena.lasting_fd);
        UniqueFd held(dup(*arena.lasting_fd));
        arena = Arena();
        arena = TestDevice()->AdoptArena(std::move(held), 4 * count, tier, true).value();
        EXPECT_TRUE(ValuesOf(arena.memory) == Ramp(count));
        EXPECT_OK(arena.export_fd);
      }
    }
  }
}

TEST(Arenas, AreNotAdoptedWithAnotherSizeOrFromAnotherKindOfDescriptor) {
  for (const Tier tier : {Tier::kDevice, Tier::kPinnedHost}) {
    const Arena arena = TestDevice()->AllocateArena(4096, tier, /*exportable=*/false).value();
    const auto adopt = [&](int fd, std::size_t bytes) {
      return TestDevice()->AdoptArena(UniqueFd(fd), bytes, tier, /*exportable=*/false);
    };
    EXPECT_FALSE(adopt(dup(arena.lasting_fd.value()), 64 * kMiB).ok());
    EXPECT_FALSE(adopt(open("/dev/zero", O_RDWR | O_CLOEXEC), 4096).ok());
    EXPECT_OK(adopt(dup(arena.lasting_fd.value()), 4096));
  }
}

TEST(Staging, CarriesMoreThanItHoldsBothWays) {
  const std::vector<float> values = Ramp((2 * Stager::kBytes / sizeof(float)) + 3);
  const std::span<const std::byte> bytes = std::as_bytes(std::span(values));
  const Buffer memory = TestDevice()->Allocate(bytes.size()).value();
  Stager stager(TestDevice().get());
  ASSERT_OK(stager.Write(memory.view, [&](std::uint64_t offset, std::span<std::byte> part) {
    std::memcpy(part.data(), &bytes[offset], part.size());
    return absl::OkStatus();
  }));
  EXPECT_TRUE(ValuesOf(memory) == values);
  std::size_t seen = 0;
  ASSERT_OK(stager.Read(memory.view, [&](std::uint64_t offset, std::span<std::byte> part) {
    EXPECT_EQ(offset, std::exchange(seen, seen + part.size()));
    EXPECT_EQ(std::memcmp(part.data(), &bytes[offset], part.size()), 0);
    EXPECT_LE(part.size(), OnGpu() ? Stager::kBytes : bytes.size());
    return absl::OkStatus();
  }));
  EXPECT_EQ(seen, bytes.size());
}

class Gpus : public testing::Test {
 protected:
  void SetUp() override {
    if (!OnGpu()) GTEST_SKIP() << "the test device is the host";
  }
};

TEST_F(Gpus, AMissingOneOrTooMuchMemoryIsAnErrorAndNoMore) {
  EXPECT_TRUE(Fails(OpenGpu(99), StatusCode::kFailedPrecondition, "cannot use cuda:99"));
  EXPECT_TRUE(Fails(TestDevice()->Allocate(std::size_t{1} << 42), StatusCode::kResourceExhausted,
                    "cannot allocate 4.0 TiB on " + TestDeviceId().ToString()));
  EXPECT_TRUE(Fails(TestDevice()->AllocateArena(std::size_t{1} << 42, Tier::kDevice, false),
                    StatusCode::kResourceExhausted, "cannot allocate 4.0 TiB"));
  EXPECT_EQ(ValuesOf(OnDevice({3}))[0], 3);
}

TEST_F(Gpus, AnArenaThatCannotLastSaysWhyAndStillWorks) {
  if (!OnEmulatedGpu()) GTEST_SKIP() << "only the emulated driver can be made to refuse";
  setenv("EMULATED_GPU_NO_EXPORT", "1", 1);
  const absl::StatusOr<Arena> arena = TestDevice()->AllocateArena(8, Tier::kDevice, false);
  unsetenv("EMULATED_GPU_NO_EXPORT");
  ASSERT_OK(arena);
  EXPECT_TRUE(Fails(arena->lasting_fd, StatusCode::kFailedPrecondition,
                    "cuMemCreate: operation not supported"));
  EXPECT_THAT(ValuesOf(arena->memory), testing::ElementsAre(0, 0));
}

TEST_F(Gpus, ABorrowedDefaultStreamOrdersWork) {
  const auto gpu = std::dynamic_pointer_cast<Gpu>(TestDevice());
  const std::array buffers = {OnDevice({7}), OnDevice({0})};
  const std::unique_ptr<Stream> borrowed = gpu->BorrowStream(nullptr);
  borrowed->Copy(buffers[1].view, buffers[0].view);
  ASSERT_OK(borrowed->Record().Wait());
  EXPECT_EQ(ValuesOf(buffers[1])[0], 7);
}

TEST_F(Gpus, AFailureIsReportedOnceAndFailsAllLaterWaits) {
  if (!OnEmulatedGpu()) GTEST_SKIP() << "only the emulated GPU can be made to fail";
  int reports = 0;
  const auto gpu = OpenGpu(TestDeviceId().index, [&](const absl::Status&) { ++reports; }).value();
  const std::unique_ptr<Stream> stream = gpu->NewStream();
  setenv("EMULATED_GPU_FAULT", "/", 1);
  const absl::Status failure = stream->Record().Wait();
  unsetenv("EMULATED_GPU_FAULT");
  EXPECT_TRUE(Fails(failure, StatusCode::kInternal, "has failed: an illegal memory access"));
  EXPECT_EQ(gpu->NewStream()->Record().Wait(), failure);
  const std::unique_ptr<Stream> host = NewHostDevice()->NewStream();
  host->WaitFor(stream->Record());
  EXPECT_EQ(host->Record().Wait(), failure);
  EXPECT_EQ(reports, 1);
}

}  // namespace
}  // namespace paramd::test
