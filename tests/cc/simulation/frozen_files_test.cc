// What a snapshot does about inherited files that are too large to read each time.
#include "tests/cc/expect.h"
#include "tests/cc/scratch.h"
#include "tests/cc/tensors.h"
#include "tests/cc/wired/trainer.h"

namespace paramd::simulation::frozen_files {
namespace {

namespace fs = std::filesystem;

using server::Coordinator;

TEST(LargeFrozenFiles, AreReadOnlyIfTouchedOrLongUnreadOrAboutToBeTheOnlyCopy) {
  const test::ScratchDirectory root;
  test::WiredCluster cluster(snapshot::Store::Open(root.path()).value(), /*shards=*/1,
                             /*spares=*/1, /*memory_bytes=*/kGiB);
  const v1::JobSpec spec = test::MakeSpec({{5}, {17 * kMiB, false}}, v1::ADAM);
  const auto step = [&] {
    test::WiredTrainer trainer(cluster);
    EXPECT_OK(trainer.Attach("job", spec));
    EXPECT_OK(trainer.Step());
  };
  const auto save = [&] {
    step();
    v1::CreateSnapshotRequest request;
    request.set_job("job");
    EXPECT_OK(cluster.Call(&Coordinator::CreateSnapshot, request));
  };
  const snapshot::Store reader = snapshot::Store::Open(root.path()).value();
  const auto frozen_file_of_head = [&] {
    const v1::Manifest head = reader.Read("job", reader.ScanJob("job").value().head).value();
    const auto file =
        std::ranges::find(head.files(), v1::SnapshotFile::FROZEN, &v1::SnapshotFile::content);
    return root / "jobs/job/files" / file->name();
  };
  const auto damage = [&](std::chrono::seconds time_change) {
    fs::path path = frozen_file_of_head();
    const auto modified = fs::last_write_time(path);
    std::fstream(path).seekp(-4, std::ios::end) << "flaw";
    fs::last_write_time(path, modified + time_change);
    return path;
  };

  save();
  fs::path damaged = damage(std::chrono::seconds(1));
  save();
  EXPECT_NE(frozen_file_of_head(), damaged);

  damaged = damage({});
  save();
  EXPECT_EQ(frozen_file_of_head(), damaged);
  for (auto tick = std::chrono::minutes(61) / Coordinator::kTick; tick > 0; --tick) cluster.Tick();
  save();
  EXPECT_NE(frozen_file_of_head(), damaged);

  damage({});
  step();
  cluster.Tick();
  v1::ResizeRequest resize;
  resize.set_shards(2);
  EXPECT_OK(cluster.Call(&Coordinator::Resize, resize));  // It loads the head.
}

}  // namespace
}  // namespace paramd::simulation::frozen_files
