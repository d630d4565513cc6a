#include "core/host_device.h"

#include "core/mapping.h"
#include "tests/cc/expect.h"
#include "tests/cc/tensors.h"

namespace paramd {
namespace {

using test::Floats;
using test::Share;

TEST(HostStream, RunsWorkInOrderAndOnlyAsFarAsItIsWaitedFor) {
  const std::unique_ptr<Stream> stream = NewHostDevice()->NewStream();
  const Buffer one = Share({1});
  const Buffer two = Share({2});
  const Buffer target = Share({0});
  stream->Copy(target.view, one.view);
  const Event first = stream->Record();
  stream->Copy(target.view, two.view);
  const Event second = stream->Record();
  EXPECT_EQ(Floats(target)[0], 0);
  ASSERT_OK(first.Wait());
  EXPECT_EQ(Floats(target)[0], 1);
  EXPECT_FALSE(second.Reached());
  ASSERT_OK(second.Wait());
  EXPECT_EQ(Floats(target)[0], 2);
}

TEST(HostDevice, AnExportedArenaCanBeReadButNotWrittenOrShrunk) {
  const absl::StatusOr<Arena> arena =
      NewHostDevice()->AllocateArena(8192, Tier::kDevice, /*exportable=*/true);
  ASSERT_OK(arena);
  ASSERT_OK(arena->export_fd);
  arena->memory.view.HostBytes()[4096] = std::byte{42};
  const FileRange second_page{*arena->export_fd, 4096, 4096};
  const absl::StatusOr<Buffer> mapped = MapShared({&second_page, 1}, Access::kReadOnly);
  ASSERT_OK(mapped);
  EXPECT_EQ(mapped->view.HostBytes()[0], std::byte{42});
  EXPECT_FALSE(MapShared({&second_page, 1}, Access::kReadWrite).ok());
  EXPECT_NE(ftruncate(*arena->export_fd, 0), 0);
}

}  // namespace
}  // namespace paramd
