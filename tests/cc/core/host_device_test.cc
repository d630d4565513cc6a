#include "core/host_device.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include "core/mapping.h"
#include "tests/cc/expect.h"
#include "tests/cc/scratch.h"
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

void ExpectOnlyReadable(const Arena& arena) {
  ASSERT_OK(arena.export_fd);
  const FileRange second_page{*arena.export_fd, 4096, 4096};
  const absl::StatusOr<Buffer> mapped = MapShared({&second_page, 1}, Access::kReadOnly);
  ASSERT_OK(mapped);
  const std::byte written = ~mapped->view.HostBytes()[0];
  arena.memory.view.HostBytes()[4096] = written;
  EXPECT_EQ(mapped->view.HostBytes()[0], written);

  EXPECT_FALSE(MapShared({&second_page, 1}, Access::kReadWrite).ok());
  EXPECT_NE(mprotect(mapped->view.HostBytes().data(), 4096, PROT_READ | PROT_WRITE), 0);
  EXPECT_LT(write(*arena.export_fd, "x", 1), 0);
  EXPECT_NE(ftruncate(*arena.export_fd, 0), 0);
  EXPECT_NE(ftruncate(arena.lasting_fd.value(), 0), 0);
  struct stat file{};
  ASSERT_EQ(fstat(*arena.export_fd, &file), 0);
  EXPECT_EQ(file.st_mode & ALLPERMS, S_IRUSR);
}

TEST(HostDevice, AnExportedArenaCanBeReadButNotWrittenOrShrunk) {
  const auto device = NewHostDevice();
  const Arena arena = device->AllocateArena(8192, Tier::kDevice, /*exportable=*/true).value();
  ExpectOnlyReadable(arena);
  const auto adopt = [&](int fd) {
    return device->AdoptArena(UniqueFd(dup(fd)), 8192, Tier::kDevice, /*exportable=*/true);
  };
  ExpectOnlyReadable(adopt(arena.lasting_fd.value()).value());
  EXPECT_FALSE(adopt(arena.export_fd.value()).ok());
}

TEST(HostDevice, AnArenaThatCannotLastSaysWhyAndStillWorks) {
  const test::FileSizeLimit limit(4096);
  const absl::StatusOr<Arena> arena = NewHostDevice()->AllocateArena(8192, Tier::kDevice, true);
  ASSERT_OK(arena);
  EXPECT_THAT(arena->lasting_fd.status().ToString(), testing::HasSubstr("File too large"));
  EXPECT_EQ(arena->export_fd.status(), arena->lasting_fd.status());
  EXPECT_EQ(Floats(arena->memory).back(), 0);
}

TEST(HostDevice, AJournalHasALaneForEachThreadThatTheJobKeepsBusy) {
  EXPECT_EQ(NewHostDevice(4)->JournalLanes(1'000'000), 2);
  EXPECT_EQ(NewHostDevice(4)->JournalLanes(100'000'000), 4);
}

}  // namespace
}  // namespace paramd
