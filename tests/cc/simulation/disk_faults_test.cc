// Every operation against every kind of bad disk. Where the seeds of simulation_test.cc mix faults
// at random, this tries each pair, and a failure at each system call of each operation.
#include <map>
#include <optional>

#include "server/snapshot/ownership.h"
#include "server/snapshot_dir.h"
#include "tests/cc/expect.h"
#include "tests/cc/scratch.h"
#include "tests/cc/simulation/failing_disk.h"
#include "tests/cc/wired/trainer.h"

namespace paramd::simulation::disk_faults {
namespace {

namespace fs = std::filesystem;

using server::Coordinator;
using test::JobContents;

constexpr const char* kName = "job";

template <typename Request>
Request About(const std::string& snapshot, bool weights_only = false) {
  Request request;
  request.set_job(kName);
  request.set_name(snapshot);
  request.set_weights_only(weights_only);
  return request;
}

// A job with the snapshots "old" and "head", and perhaps a step since. Its directory is owned.
class Scene {
 public:
  explicit Scene(bool has_unsaved_step) {
    fs::create_directory(root);
    auto ownership = snapshot::TakeOwnership(root, std::chrono::hours(1)).value();
    owner_file = root / ownership->owner_file();
    cluster.emplace(snapshot::Store::Open(root, std::move(ownership)).value(), /*shards=*/2);
    test::WiredTrainer trainer(*cluster);
    EXPECT_OK(trainer.Attach(kName, test::SmallSpec()));
    for (const char* name : {"old", "head"}) {
      EXPECT_OK(trainer.Step());
      cluster->Tick();
      EXPECT_OK(Save(name));
    }
    if (has_unsaved_step) {
      EXPECT_OK(trainer.Step());
    }
    cluster->Tick();
  }

  absl::Status Save(const std::string& name, bool weights_only = false) {
    const auto request = About<v1::CreateSnapshotRequest>(name, weights_only);
    return cluster->Call(&Coordinator::CreateSnapshot, request).status();
  }

  template <typename Result>
  absl::Status Ask(test::WiredCluster::Method<v1::SnapshotRequest, Result> method,
                   const std::string& name, bool weights_only = false) {
    return cluster->Call(method, About<v1::SnapshotRequest>(name, weights_only)).status();
  }

  // As on SIGTERM, with a supervisor that starts the shard again.
  absl::Status StopAndStart() {
    v1::ShardMessage leaving;
    leaving.mutable_leaving();
    cluster->coordinator().OnShardMessage(1, leaving);
    cluster->coordinator().Run();
    return AwaitStop();
  }

  // A stop that has failed goes on by itself.
  absl::Status AwaitStop() {
    cluster->Settle();
    for (int tick = 0; tick < 80 && is_serving(); ++tick) {
      cluster->Tick();
      cluster->Settle();
    }
    if (is_serving()) return Unavailable("the cluster has not stopped");
    for (const std::uint32_t shard : {0, 1}) cluster->RestartShard(shard);
    cluster->Settle();
    return absl::OkStatus();
  }

  bool is_serving() { return cluster->coordinator().GetStatus().ready(); }

  // Empty if there is no job.
  absl::StatusOr<JobContents> Read() {
    if (!is_serving()) RETURN_IF_ERROR(AwaitStop());
    if (!cluster->coordinator().ListSnapshots(kName).ok()) return JobContents();
    test::WiredTrainer reader(*cluster);
    RETURN_IF_ERROR(reader.Attach(kName, test::SmallSpec()));
    return reader.Read();
  }

  std::map<fs::path, std::string> Files() const {
    std::map<fs::path, std::string> files;
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(root)) {
      if (entry.is_regular_file()) files[entry.path()] = test::ContentOf(entry.path());
    }
    return files;
  }

  const test::ScratchDirectory scratch;
  const fs::path root = scratch / "snapshots";
  fs::path owner_file;
  std::optional<test::WiredCluster> cluster;
};

struct Operation {
  const char* name;
  absl::Status (*run)(Scene&);
  bool has_unsaved_step = true;
};

void PrintTo(const Operation& operation, std::ostream* out) { *out << operation.name; }

const Operation kOperations[] = {
    {"Save", [](Scene& scene) { return scene.Save("new"); }},
    {"SaveWeights", [](Scene& scene) { return scene.Save("new", true); }},
    {"Verify", [](Scene& scene) { return scene.Ask(&Coordinator::VerifySnapshot, "old"); }},
    {"Restore", [](Scene& scene) { return scene.Ask(&Coordinator::RestoreSnapshot, "old"); }},
    {"RestoreHead", [](Scene& scene) { return scene.Ask(&Coordinator::RestoreSnapshot, "head"); }},
    {"RestoreWeights",
     [](Scene& scene) { return scene.Ask(&Coordinator::RestoreSnapshot, "old", true); }},
    {"Delete", [](Scene& scene) { return scene.Ask(&Coordinator::DeleteSnapshot, "old"); }},
    {"DeleteJob",
     [](Scene& scene) {
       v1::JobRequest request;
       request.set_job(kName);
       return scene.cluster->Call(&Coordinator::DeleteJob, request).status();
     }},
    {"Fork",
     [](Scene& scene) {
       v1::ForkRequest request;
       request.set_job(kName);
       request.set_fork("fork");
       RETURN_IF_ERROR(scene.cluster->Call(&Coordinator::ForkJob, request).status());
       return test::WiredTrainer(*scene.cluster).Attach("fork", test::SmallSpec());
     }},
    {"CreateAnotherJob",
     [](Scene& scene) {
       return test::WiredTrainer(*scene.cluster).Attach("other", test::SmallSpec());
     }},
    {"Resize",
     [](Scene& scene) {
       v1::ResizeRequest request;
       request.set_shards(1);
       return scene.cluster->Call(&Coordinator::Resize, request).status();
     }},
    {"Stop", [](Scene& scene) { return scene.StopAndStart(); }},
    {"StopSaved", [](Scene& scene) { return scene.StopAndStart(); }, false},
};

class BadDisk : public testing::TestWithParam<Operation> {
 protected:
  void SetUp() override {
    Scene scene(GetParam().has_unsaved_step);
    before_ = scene.Read().value();
    ASSERT_OK(GetParam().run(scene));
    after_ = scene.Read().value();
  }

  // Checks, once the disk is good again, that the operation took effect if and only if it said so,
  // and that the job survives a restart. Returns whether all that holds.
  bool ExpectNoHarm(Scene& scene, const absl::Status& outcome, bool snapshots_are_whole = true) {
    SCOPED_TRACE(outcome.ToString());
    const JobContents& expected = outcome.ok() ? after_ : before_;
    const auto expect_contents = [&] {
      const absl::StatusOr<JobContents> contents = scene.Read();
      EXPECT_OK(contents);
      EXPECT_TRUE(contents.value_or(expected) == expected);
    };
    expect_contents();
    v1::ResizeRequest both;  // Shard 1 must hold the job for its stop to save it.
    both.set_shards(2);
    scene.cluster->Call(&Coordinator::Resize, both).IgnoreError();
    EXPECT_OK(scene.StopAndStart());
    expect_contents();
    const auto list =
        scene.cluster->coordinator().ListSnapshots(kName).value_or(v1::SnapshotList());
    for (const v1::SnapshotInfo& info : list.snapshots()) {
      if (!snapshots_are_whole && info.name() != list.head() && info.name() != "new") continue;
      EXPECT_OK(scene.Ask(&Coordinator::VerifySnapshot, info.name()));
    }
    return !HasFailure();
  }

  // Runs the operation under the rule that `rule_for` makes for 0, 1, 2 and so on, until it fails
  // no call.
  void TryEachCall(const std::function<FailingDisk::Rule(int)>& rule_for) {
    for (int calls = 0;; ++calls) {
      SCOPED_TRACE(absl::StrCat("after ", calls, " calls"));
      Scene scene(GetParam().has_unsaved_step);
      bool failed = false;
      const absl::Status outcome = RunUnder(scene, [&, rule = rule_for(calls)](DiskCall call) {
        const int error = rule(call);
        failed |= error != 0;
        return error;
      });
      if (!ExpectNoHarm(scene, outcome) || !failed) return;
    }
  }

  static absl::Status RunUnder(Scene& scene, FailingDisk::Rule rule) {
    const FailingDisk disk(std::move(rule));
    return GetParam().run(scene);
  }

  static FailingDisk::Rule From(int calls, FailingDisk::Rule rule) {
    return [calls, rule = std::move(rule)](DiskCall call) mutable {
      const int error = rule(call);
      return error != 0 && calls-- <= 0 ? error : 0;
    };
  }

 private:
  JobContents before_;
  JobContents after_;
};

TEST_P(BadDisk, FailsOnce) { TryEachCall(FailingDisk::OnceAfter); }

TEST_P(BadDisk, FillsUp) {
  TryEachCall([](int calls) { return From(calls, FailingDisk::Full()); });
}

TEST_P(BadDisk, TurnsReadOnly) {
  TryEachCall([](int calls) { return From(calls, FailingDisk::ReadOnly()); });
}

TEST_P(BadDisk, CannotBeRead) {
  Scene scene(GetParam().has_unsaved_step);
  ExpectNoHarm(scene,
               RunUnder(scene, [](DiskCall call) { return call == DiskCall::kRead ? EIO : 0; }));
}

TEST_P(BadDisk, IsUnmounted) {
  Scene scene(GetParam().has_unsaved_step);
  fs::rename(scene.root, scene.scratch / "away");
  const absl::Status outcome = GetParam().run(scene);
  EXPECT_FALSE(outcome.ok());
  ASSERT_FALSE(fs::exists(scene.root));
  fs::rename(scene.scratch / "away", scene.root);
  ExpectNoHarm(scene, outcome);
}

TEST_P(BadDisk, HasAnotherOwner) {
  Scene scene(GetParam().has_unsaved_step);
  const auto successor = snapshot::TakeOwnership(scene.root, std::chrono::milliseconds(100));
  ASSERT_OK(successor);
  const auto files = scene.Files();
  GetParam().run(scene).IgnoreError();
  EXPECT_TRUE(scene.Files() == files);
}

TEST_P(BadDisk, HasADamagedOrMissingFile) {
  const std::size_t count = Scene(GetParam().has_unsaved_step).Files().size();
  for (std::size_t index = 0; index < 2 * count; ++index) {
    Scene scene(GetParam().has_unsaved_step);
    const auto files = scene.Files();
    const auto& [path, content] = *std::next(files.begin(), static_cast<int>(index / 2));
    SCOPED_TRACE(path.string() + (index % 2 == 0 ? " is missing" : " is damaged"));
    fs::remove(path);
    if (index % 2 == 1 && !content.empty()) {
      test::Overwrite(path, test::WithFlippedBit(content, content.size() - 1));
    }
    if (!ExpectNoHarm(scene, GetParam().run(scene), /*snapshots_are_whole=*/false)) return;
  }
}

INSTANTIATE_TEST_SUITE_P(Operations, BadDisk, testing::ValuesIn(kOperations),
                         [](const auto& info) { return info.param.name; });

TEST(FullDisk, ASavedJobRestartsAndCanBeMadeRoomFor) {
  Scene scene(/*has_unsaved_step=*/false);
  const JobContents before = scene.Read().value();
  const FailingDisk disk(FailingDisk::Full());
  ASSERT_OK(scene.StopAndStart());
  EXPECT_TRUE(scene.Read().value() == before);
  EXPECT_OK(scene.Ask(&Coordinator::DeleteSnapshot, "old"));
}

TEST(FullDisk, AStopWaitsForRoomAndServesMeanwhile) {
  Scene scene(/*has_unsaved_step=*/true);
  const JobContents before = scene.Read().value();
  {
    const FailingDisk disk(FailingDisk::Full());
    EXPECT_FALSE(scene.StopAndStart().ok());
    EXPECT_THAT(scene.cluster->coordinator().GetStatus().jobs(0).snapshot_error(),
                testing::HasSubstr("No space left"));
    EXPECT_OK(scene.Ask(&Coordinator::DeleteSnapshot, "old"));
  }
  ASSERT_OK(scene.AwaitStop());
  EXPECT_TRUE(scene.Read().value() == before);
}

TEST(Probe, RefusesADiskThatCannotRenameOrIsReadOnlyButNotAFullOne) {
  const test::ScratchDirectory scratch;
  const auto catalog = server::Catalog::Open(scratch / "catalog").value();
  const auto open_under = [&](FailingDisk::Rule rule) {
    const FailingDisk disk(std::move(rule));
    return server::OpenSnapshotDir(scratch / "snapshots", *catalog, "lock").status().ToString();
  };
  ASSERT_EQ(open_under(nullptr), "OK");
  EXPECT_EQ(open_under(FailingDisk::Full()), "OK");
  EXPECT_THAT(open_under(FailingDisk::ReadOnly()),
              testing::ContainsRegex("cannot hold snapshots.*Read-only file system"));
  // The probe renames a file twice, and then a directory.
  for (const int renames : {0, 1, 2}) {
    const auto rule = [left = renames](DiskCall call) mutable {
      return call == DiskCall::kChange && left-- == 0 ? ENOSYS : 0;
    };
    EXPECT_THAT(open_under(rule), testing::ContainsRegex("cannot hold snapshots.*cannot replace"));
  }
}

TEST(FailedClose, FailsTheFile) {
  const test::ScratchDirectory scratch;
  // The write and the sync succeed, and the close fails.
  const FailingDisk disk(FailingDisk::OnceAfter(2));
  EXPECT_THAT(WriteNewFile(scratch / "file", "content").ToString(),
              testing::HasSubstr("cannot close"));
  EXPECT_FALSE(fs::exists(scratch / "file"));
}

TEST(MissingFolder, KeepsTheJobOfflineUntilItIsBack) {
  Scene scene(/*has_unsaved_step=*/false);
  const JobContents before = scene.Read().value();
  fs::rename(scene.root / "jobs/job", scene.scratch / "away");
  scene.cluster->RestartShard(1);
  scene.cluster->Settle();
  EXPECT_TRUE(test::Fails(scene.Read(), absl::StatusCode::kFailedPrecondition, "head.json"));
  fs::rename(scene.scratch / "away", scene.root / "jobs/job");
  EXPECT_TRUE(scene.Read().value() == before);
}

}  // namespace
}  // namespace paramd::simulation::disk_faults
