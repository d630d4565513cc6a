#include "server/snapshot/ownership.h"

#include "server/snapshot_dir.h"
#include "tests/cc/expect.h"
#include "tests/cc/scratch.h"

namespace paramd::snapshot {
namespace {

using namespace std::chrono_literals;

constexpr absl::StatusCode kRefused = absl::StatusCode::kFailedPrecondition;

// The tests use a `longest_silence` of an hour in two ways. A successor that had to wait it out
// would time the test out, and an owner that is given it seems frozen.
TEST(Ownership, ARunningOwnerKeepsTheDirectory) {
  const test::ScratchDirectory root;
  const auto owner = TakeOwnership(root.path(), 100ms).value();
  EXPECT_TRUE(test::Fails(TakeOwnership(root.path()), kRefused, "another running cluster"));
  EXPECT_OK(owner->Check());
  EXPECT_OK(CheckOwnerFile(root.path(), owner->owner_file()));
}

TEST(Ownership, AnOwnerThatStoppedOrWasKilledHereIsNotWaitedFor) {
  const test::ScratchDirectory root;
  const std::string name = TakeOwnership(root.path()).value()->owner_file();
  EXPECT_OK(TakeOwnership(root.path(), 1h));
  // This is the state that a kill leaves.
  std::filesystem::rename(root / "owner-none", root / name);
  EXPECT_OK(TakeOwnership(root.path(), 1h));
}

TEST(Ownership, ASilentOwnerIsDisplacedForGood) {
  const test::ScratchDirectory root;
  const auto frozen = TakeOwnership(root.path(), 1h).value();
  auto successor = TakeOwnership(root.path(), 100ms).value();
  EXPECT_TRUE(test::Fails(frozen->Check(), kRefused, "has taken over"));
  EXPECT_TRUE(
      test::Fails(CheckOwnerFile(root.path(), frozen->owner_file()), kRefused, "taken over"));
  EXPECT_TRUE(frozen->displaced());
  EXPECT_OK(successor->Check());
  successor.reset();
  EXPECT_FALSE(frozen->Check().ok());
}

TEST(Ownership, ADirectoryThatWasRemovedCanBeMadeAnew) {
  const test::ScratchDirectory root;
  const auto owner = TakeOwnership(root.path(), 1h).value();
  const std::string id = ReadDirectoryId(root.path()).value();
  std::filesystem::remove_all(root.path());
  std::filesystem::create_directory(root.path());
  EXPECT_TRUE(test::Fails(owner->Check(), kRefused, id));
  test::Overwrite(root / "id", id);
  EXPECT_OK(owner->Check());
}

TEST(SnapshotDir, OnlyOneThatHoldsTheCatalogsJobsIsAccepted) {
  const test::ScratchDirectory scratch;
  const auto catalog = server::Catalog::Open(scratch / "catalog").value();
  ASSERT_OK(server::OpenSnapshotDir(scratch / "own", *catalog, "lock"));
  v1::CatalogEntry entry;
  entry.set_job("job");
  entry.mutable_snapshots()->set_head("a");
  ASSERT_OK(catalog->PutJob(entry));
  ASSERT_OK(Store::Open(scratch / "foreign"));
  for (const char* name : {"unmounted", "foreign"}) {
    EXPECT_TRUE(test::Fails(server::OpenSnapshotDir(scratch / name, *catalog, "lock"), kRefused,
                            "job 'job' is not there"));
  }
  EXPECT_FALSE(std::filesystem::exists(scratch / "unmounted"));
  EXPECT_OK(server::OpenSnapshotDir(scratch / "own", *catalog, "lock"));
  std::filesystem::create_directories(scratch / "copy/jobs/job/snapshots");
  test::Overwrite(scratch / "copy/jobs/job/snapshots/a.json", "");
  EXPECT_OK(server::OpenSnapshotDir(scratch / "copy", *catalog, "lock"));
}

}  // namespace
}  // namespace paramd::snapshot
