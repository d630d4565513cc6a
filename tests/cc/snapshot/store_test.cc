#include "server/snapshot/store.h"

#include <array>
#include <cmath>
#include <limits>

#include "absl/strings/str_replace.h"
#include "core/snapshot/envelope.h"
#include "core/snapshot/pieces.h"
#include "tests/cc/expect.h"
#include "tests/cc/scratch.h"
#include "tests/cc/snapshot/reader.h"

namespace paramd::snapshot {
namespace {

namespace fs = std::filesystem;

using absl::StatusCode;
using test::ContentOf;
using test::Fails;
using test::NamesIn;
using test::Overwrite;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::UnorderedElementsAre;

void AddBuffer(v1::Manifest& manifest, const std::string& name, v1::DType dtype,
               const std::vector<std::int64_t>& shape, const std::string& data) {
  v1::ModelBuffer& buffer = *manifest.mutable_state()->add_buffers();
  buffer.set_name(name);
  buffer.set_dtype(dtype);
  buffer.mutable_shape()->Assign(shape.begin(), shape.end());
  buffer.set_data(data);
}

class StoreTest : public testing::Test {
 protected:
  // A manifest, not yet committed, whose one file is in the pool.
  v1::Manifest Prepare(const std::string& name, const std::string& job = "job") {
    v1::Manifest manifest;
    manifest.set_job(job);
    manifest.mutable_info()->set_name(name);
    manifest.mutable_info()->set_created_unix_ms(++clock_ms_);
    v1::TensorSpec& tensor = *manifest.mutable_spec()->add_tensors();
    tensor.set_name("w");
    tensor.add_shape(2);
    tensor.set_dtype(v1::F32);
    manifest.mutable_state()->add_tensor_steps(0);
    std::array<float, 2> values = {1, 2};
    const std::vector<PieceMemory> pieces = {
        {"w", v1::MASTER, v1::F32, 0, View::OfHost(std::span<float>(values))}};
    *manifest.add_files() =
        SavePieces(root_.path(), job, v1::SnapshotFile::FROZEN, pieces, test::ReaderOf(pieces))
            .value();
    return manifest;
  }

  // Returns the name of the snapshot's file.
  std::string Take(const std::string& name) {
    const v1::Manifest manifest = Prepare(name);
    EXPECT_OK(store_.Commit(manifest));
    return manifest.files(0).name();
  }

  StoredJob OnlyJob() const {
    const std::vector<StoredJob> jobs = store_.Scan().value();
    EXPECT_EQ(jobs.size(), 1);
    return jobs.at(0);
  }

  std::vector<std::string> SnapshotNames() const {
    std::vector<std::string> names;
    for (const v1::SnapshotInfo& info : OnlyJob().snapshots) names.push_back(info.name());
    return names;
  }

  // Changes the manifest of "a", and gives it a matching checksum.
  void Rewrap(const std::string& from, const std::string& to) const {
    const std::string content = UnwrapEnvelope(ContentOf(manifest_a_)).value();
    ASSERT_THAT(content, testing::HasSubstr(from));
    Overwrite(manifest_a_, WrapInEnvelope(absl::StrReplaceAll(content, {{from, to}})));
  }

  test::ScratchDirectory root_;
  Store store_ = Store::Open(root_.path()).value();
  fs::path pool_ = root_ / "jobs/job/files";
  fs::path manifest_a_ = root_ / "jobs/job/snapshots/a.json";
  std::int64_t clock_ms_ = 0;
};

TEST_F(StoreTest, DirectoryKeepsItsOwnId) {
  EXPECT_EQ(Store::Open(root_.path())->id(), store_.id());
  EXPECT_EQ(ReadDirectoryId(root_.path()).value(), store_.id());
  EXPECT_TRUE(Fails(ReadDirectoryId(root_ / "other"), StatusCode::kNotFound, "other/id"));
  EXPECT_NE(Store::Open(root_ / "other")->id(), store_.id());
  Overwrite(root_ / "id", "");
  EXPECT_TRUE(Fails(Store::Open(root_.path()), StatusCode::kDataLoss, "id is damaged"));
}

TEST_F(StoreTest, SpecAndStateRoundTripExactly) {
  v1::Manifest manifest = Prepare("a");
  v1::JobSpec& spec = *manifest.mutable_spec();
  spec.set_group_count(1);
  spec.mutable_tensors(0)->add_aliases(std::string("\0\"\\\u2028\U0001F600<", 11));
  (*spec.mutable_export_files())["a \"b\".json"] = "{\n  \"é\": 1\n}\n";
  v1::JobState& state = *manifest.mutable_state();
  state.set_step((std::uint64_t{1} << 63) + 1);
  state.add_groups()->set_lr(0.1 + 0.2);
  state.mutable_groups(0)->set_eps(std::numeric_limits<double>::denorm_min());
  state.mutable_groups(0)->set_weight_decay(1e300);
  state.add_trainer_states(std::string("\0\xff\x80", 3));
  state.add_trainer_states("");
  AddBuffer(manifest, "__metadata__", v1::U8, {3}, "abc");
  AddBuffer(manifest, "empty", v1::F32, {0, 2}, "");
  AddBuffer(manifest, "norm/count", v1::I64, {}, "12345678");

  const v1::SnapshotInfo info = store_.Commit(manifest).value();
  const v1::Manifest read = store_.Read("job", "a").value();
  EXPECT_EQ(read.spec().SerializeAsString(), spec.SerializeAsString());
  EXPECT_EQ(read.state().SerializeAsString(), state.SerializeAsString());
  EXPECT_EQ(read.info().SerializeAsString(), info.SerializeAsString());
  ASSERT_EQ(read.files_size(), 2);
  EXPECT_EQ(info.bytes(), fs::file_size(pool_ / read.files(0).name()) +
                              fs::file_size(pool_ / read.files(1).name()));
  EXPECT_THAT(ContentOf(manifest_a_), testing::Not(testing::HasSubstr("norm/count")));
}

TEST_F(StoreTest, NonFiniteGradientNormsRoundTrip) {
  for (const double norm : {std::nan(""), HUGE_VAL, std::numeric_limits<double>::max()}) {
    v1::Manifest manifest = Prepare(absl::StrCat(norm));
    manifest.mutable_state()->mutable_last()->set_grad_norm(norm);
    ASSERT_OK(store_.Commit(manifest));
    EXPECT_THAT(store_.Read("job", absl::StrCat(norm)).value().state().last().grad_norm(),
                testing::NanSensitiveDoubleEq(norm));
  }
}

TEST_F(StoreTest, HeadFollowsCommitsAndCanBeSet) {
  Take("z");
  Take("a");
  EXPECT_THAT(SnapshotNames(), ElementsAre("z", "a"));
  EXPECT_EQ(OnlyJob().head, "a");
  ASSERT_OK(store_.SetHead("job", "z"));
  EXPECT_TRUE(Fails(store_.SetHead("job", "b"), StatusCode::kNotFound, "no snapshot 'b'"));
  EXPECT_TRUE(Fails(store_.Delete("job", "z"), StatusCode::kFailedPrecondition, "is the head"));
  EXPECT_EQ(OnlyJob().head, "z");
}

TEST_F(StoreTest, SnapshotIsNeverOverwritten) {
  const std::string file = Take("a");
  EXPECT_TRUE(Fails(store_.Commit(Prepare("a")), StatusCode::kAlreadyExists, "snapshot 'a'"));
  EXPECT_EQ(store_.Read("job", "a").value().files(0).name(), file);
}

TEST_F(StoreTest, OddNamesStayInsideTheirDirectory) {
  for (const std::string& name :
       std::vector<std::string>{".", "..", "../x", "/", "id", "HEAD", ".tmp-1", "%2F", "a.json",
                                "\n", "日本語", std::string("a\0b", 3), std::string(80, '/')}) {
    SCOPED_TRACE(Printable(name));
    ASSERT_OK(store_.Commit(Prepare(name, name)));
    ASSERT_OK(store_.Sweep(name));
    EXPECT_EQ(OnlyJob().name, name);
    EXPECT_EQ(OnlyJob().head, name);
    EXPECT_THAT(SnapshotNames(), ElementsAre(name));
    EXPECT_OK(VerifyFile(root_.path(), name, store_.Read(name, name).value().files(0)));
    ASSERT_OK(store_.DeleteJob(name));
    EXPECT_THAT(NamesIn(root_.path()), ElementsAre("id", "jobs"));
    EXPECT_THAT(NamesIn(root_ / "jobs"), IsEmpty());
  }
}

TEST_F(StoreTest, InvalidNamesTouchNothing) {
  Take("a");
  EXPECT_TRUE(Fails(store_.DeleteJob(""), StatusCode::kInvalidArgument, "job name is empty"));
  EXPECT_TRUE(Fails(store_.Delete("job", ""), StatusCode::kInvalidArgument, "name is empty"));
  EXPECT_TRUE(Fails(store_.Read("job", std::string(81, 'a')), StatusCode::kInvalidArgument, "80"));
  EXPECT_THAT(SnapshotNames(), ElementsAre("a"));
}

TEST_F(StoreTest, EveryFlippedBitAndTruncationOfAManifestIsRefusedByName) {
  Take("a");
  const std::string whole = ContentOf(manifest_a_);
  for (std::size_t i = 0; i < whole.size(); ++i) {
    for (const std::string& damaged : {test::WithFlippedBit(whole, i), whole.substr(0, i)}) {
      Overwrite(manifest_a_, damaged);
      const bool looks_newer = damaged.starts_with(absl::StrCat(R"({"format": )", kFormat + 1));
      const StatusCode code = looks_newer ? StatusCode::kFailedPrecondition : StatusCode::kDataLoss;
      EXPECT_TRUE(Fails(store_.Read("job", "a"), code, manifest_a_)) << damaged;
    }
  }
  EXPECT_THAT(SnapshotNames(), ElementsAre("a"));
}

TEST_F(StoreTest, NewerFormatIsRefusedBeforeAnythingElse) {
  Take("a");
  Overwrite(manifest_a_, "{\n  \"format\": 3, and the rest may be anything");
  EXPECT_TRUE(Fails(store_.Read("job", "a"), StatusCode::kFailedPrecondition,
                    "a.json has format 3, which needs a newer paramd"));
}

TEST_F(StoreTest, ManifestWithAGoodChecksumIsStillValidated) {
  const std::string file = Take("a");
  const std::string whole = ContentOf(manifest_a_);
  const std::vector<std::array<std::string, 3>> cases = {
      {file, "../../../" + file, "is no snapshot file's name"},
      {R"("shape":["2"])", R"("shape":["-2"])", "negative"},
      {R"("tensor_steps":["0"])", R"("tensor_steps":["0","0"])", "step counts for 2 of 1"},
      {R"("job":"job")", R"("job":"other")", "describes snapshot 'a' of job 'other'"},
      {R"("job":"job")", R"("job":"job","novelty":1)", "novelty"},
  };
  for (const auto& [from, to, reason] : cases) {
    Overwrite(manifest_a_, whole);
    Rewrap(from, to);
    EXPECT_TRUE(Fails(store_.Read("job", "a"), StatusCode::kDataLoss, reason));
  }
}

TEST_F(StoreTest, DamagedBuffersAreRefusedByFileName) {
  v1::Manifest manifest = Prepare("a");
  AddBuffer(manifest, "mean", v1::F32, {1}, "1234");
  ASSERT_OK(store_.Commit(manifest));
  const fs::path path = pool_ / store_.Read("job", "a").value().files(1).name();
  Overwrite(path, test::WithFlippedBit(ContentOf(path), fs::file_size(path) - 1));
  EXPECT_TRUE(Fails(store_.Read("job", "a"), StatusCode::kDataLoss, path));
}

TEST_F(StoreTest, DamagedHeadIsReportedAndCanBeSetAgain) {
  Take("step-10");
  Take("step-11");
  const fs::path head = root_ / "jobs/job/HEAD";
  Overwrite(head, absl::StrReplaceAll(ContentOf(head), {{"step-11", "step-10"}}));
  EXPECT_EQ(OnlyJob().head, "");
  EXPECT_TRUE(Fails(OnlyJob().head_status, StatusCode::kDataLoss, "HEAD is damaged"));
  ASSERT_OK(store_.SetHead("job", "step-11"));
  EXPECT_OK(OnlyJob().head_status);
}

TEST_F(StoreTest, ManifestIsNotWrittenWithoutItsFiles) {
  const v1::Manifest manifest = Prepare("a");
  fs::remove(pool_ / manifest.files(0).name());
  EXPECT_TRUE(Fails(store_.Commit(manifest), StatusCode::kDataLoss, "is missing"));
  EXPECT_THAT(SnapshotNames(), IsEmpty());
}

TEST_F(StoreTest, FullDiskKeepsThePreviousSnapshot) {
  const std::string kept = Take("a");
  v1::Manifest manifest = Prepare("b");
  AddBuffer(manifest, "mean", v1::F32, {1}, "1234");
  manifest.mutable_state()->add_trainer_states(std::string(200'000, 'x'));
  {
    const test::FileSizeLimit limit(100'000);
    EXPECT_TRUE(Fails(store_.Commit(manifest), StatusCode::kOutOfRange, "b.json"));
  }
  EXPECT_EQ(OnlyJob().head, "a");
  EXPECT_THAT(NamesIn(manifest_a_.parent_path()), ElementsAre("a.json"));
  EXPECT_THAT(NamesIn(pool_), UnorderedElementsAre(kept, manifest.files(0).name()));
}

TEST_F(StoreTest, SharedFileGoesWithItsLastSnapshot) {
  v1::Manifest manifest = Prepare("a");
  ASSERT_OK(store_.Commit(manifest));
  manifest.mutable_info()->set_name("b");
  ASSERT_OK(store_.Commit(manifest));
  const std::string other = Take("c");

  ASSERT_OK(store_.Delete("job", "a"));
  EXPECT_THAT(NamesIn(pool_), UnorderedElementsAre(manifest.files(0).name(), other));
  ASSERT_OK(store_.Delete("job", "b"));
  EXPECT_THAT(NamesIn(pool_), ElementsAre(other));
}

TEST_F(StoreTest, DeletionReadsNoManifestThatIsKnown) {
  const std::string first = Take("a");
  Take("b");
  const std::string third = Take("c");
  // If the manifest were parsed again, it would be found unreadable, and no file would be removed.
  const auto modified = fs::last_write_time(manifest_a_);
  Overwrite(manifest_a_, std::string(fs::file_size(manifest_a_), ' '));
  fs::last_write_time(manifest_a_, modified);
  ASSERT_OK(store_.Delete("job", "b"));
  EXPECT_THAT(NamesIn(pool_), UnorderedElementsAre(first, third));
}

TEST_F(StoreTest, FilesAndFoldersArePrivate) {
  fs::permissions(root_ / "jobs", fs::perms::all);
  ASSERT_OK(Store::Open(root_.path()));
  v1::Manifest manifest = Prepare("a");
  AddBuffer(manifest, "mean", v1::F32, {1}, "1234");
  ASSERT_OK(store_.Commit(manifest));
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(root_.path())) {
    EXPECT_EQ(entry.status().permissions() & (fs::perms::group_all | fs::perms::others_all),
              fs::perms::none)
        << entry.path();
  }
}

TEST_F(StoreTest, SweepRemovesLeftoversButNoForeignFile) {
  const std::string kept = Take("a");
  Prepare("never committed");
  Overwrite(pool_ / "notes.txt", "");
  Overwrite(manifest_a_.parent_path() / ".tmp-1", "");
  ASSERT_OK(store_.Sweep("job"));
  EXPECT_THAT(NamesIn(pool_), UnorderedElementsAre(kept, "notes.txt"));
  EXPECT_THAT(NamesIn(manifest_a_.parent_path()), ElementsAre("a.json"));
}

TEST_F(StoreTest, UnreadableManifestKeepsAllFilesUntilItIsDeleted) {
  const std::string first = Take("a");
  const std::string second = Take("b");
  Overwrite(manifest_a_, R"({"format": 3})");
  ASSERT_OK(store_.Sweep("job"));
  EXPECT_THAT(NamesIn(pool_), UnorderedElementsAre(first, second));
  ASSERT_OK(store_.Delete("job", "a"));
  EXPECT_THAT(NamesIn(pool_), ElementsAre(second));
}

TEST_F(StoreTest, ScanIgnoresForeignEntries) {
  Take("a");
  fs::create_directories(root_ / "jobs/lost+found/files");
  fs::create_directories(root_ / "jobs/photos");
  Overwrite(root_ / "jobs/readme", "");
  Overwrite(manifest_a_.parent_path() / "a.json.bak", "");
  EXPECT_THAT(SnapshotNames(), ElementsAre("a"));
}

TEST_F(StoreTest, InterruptedJobDeletionIsFinishedByOpen) {
  Take("a");
  fs::rename(root_ / "jobs/job", root_ / "jobs/.tmp-1");
  EXPECT_THAT(store_.Scan().value(), IsEmpty());
  EXPECT_OK(store_.DeleteJob("job"));
  ASSERT_OK(Store::Open(root_.path()));
  EXPECT_THAT(NamesIn(root_ / "jobs"), IsEmpty());
}

}  // namespace
}  // namespace paramd::snapshot
