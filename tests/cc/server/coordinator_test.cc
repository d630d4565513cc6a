// The coordinator alone, with scripted messages: orders of events that real processes seldom give.
#include "server/coordinator/coordinator.h"

#include <deque>
#include <filesystem>

#include "absl/strings/str_replace.h"
#include "core/limits.h"
#include "core/protocol.h"
#include "core/text.h"
#include "google/protobuf/text_format.h"
#include "tests/cc/expect.h"

namespace paramd::server {
namespace {

using testing::HasSubstr;

constexpr const char* kAttach =
    R"(attach { job: "job" spec { optimizer: SGD group_count: 1
                                  tensors { name: "w" shape: 4 dtype: F32 trainable: true } } })";
constexpr const char* kFinish =
    "finish { attempt: 1 settings { groups { lr: 1 } loss_scale: 1 } items: 1 "
    "chunk_counts: [0, 0] }";

// Two shards that answer only when told to.
class Script : public testing::Test, private Effects {
 protected:
  ~Script() override { std::filesystem::remove_all(store_.root()); }

  void Join(std::uint32_t shard, std::uint64_t epoch = 0) {
    v1::ShardMessage::Hello hello;
    hello.set_protocol(kProtocol);
    hello.set_index(shard);
    hello.set_epoch(epoch);
    ASSERT_OK(coordinator_.OnShardHello(hello));
    coordinator_.Run();
  }

  // Answers every command and does all disk work, until there is none.
  void Settle() {
    for (; !pending_.empty(); pending_.pop_front()) {
      pending_.front()();
      coordinator_.Run();
    }
  }

  // Returns the request's id.
  std::uint64_t Say(PeerId peer, const std::string& text) {
    v1::TrainerMessage message;
    EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &message));
    message.set_id(++last_id_);
    coordinator_.OnTrainerMessage(peer, message);
    coordinator_.Run();
    return last_id_;
  }

  void See(PeerId peer) { Say(peer, absl::StrCat("seen { serial: ", views_[peer].serial(), " }")); }

  void Lose(PeerId peer) {
    coordinator_.OnTrainerGone(peer);
    coordinator_.Run();
  }

  // Trainers 1 and 2 hold ranks 0 and 1 of a new job.
  void StartJob(const std::string& attach = kAttach) {
    Join(0);
    Join(1);
    Say(1, attach);
    Settle();
    Say(1, "end_write {}");
    Settle();
    See(1);
    Settle();
    Say(2, attach);
    Say(1, "claim { rank: 0 world_size: 2 }");
    Say(2, "claim { rank: 1 world_size: 2 }");
    Settle();
  }

  std::string ErrorOf(std::uint64_t id) { return replies_[id].error().message(); }
  v1::JobStatus Status() const { return coordinator_.GetStatus().jobs(0); }

  const snapshot::Store store_ =
      snapshot::Store::Open(testing::TempDir() + "paramd-" + RandomHex()).value();
  Coordinator coordinator_{*this, {.shards = 2}, {.epoch = 3}, /*seed=*/1};
  std::map<std::uint64_t, v1::CoordinatorMessage> replies_;
  std::map<PeerId, v1::JobView> views_;
  std::map<v1::Command::KindCase, int> commands_;

 private:
  void SendToTrainer(PeerId trainer, const v1::CoordinatorMessage& message) override {
    if (message.has_view()) {
      views_[trainer] = message.view();
    } else {
      replies_[message.id()] = message;
    }
  }

  void CutOffShard(std::uint32_t /*shard*/) override {}
  void SendToShard(std::uint32_t shard, const v1::Command& command) override {
    ++commands_[command.kind_case()];
    pending_.emplace_back([this, shard, id = command.id()] {
      if (!coordinator_.GetStatus().shards(static_cast<int>(shard)).up()) return;
      v1::ShardMessage message;
      message.mutable_answer()->set_command_id(id);
      message.mutable_answer()->set_raw_squares(8);
      message.mutable_answer()->set_edited_squares(8);
      coordinator_.OnShardMessage(shard, message);
    });
  }

  void UseDisk(std::uint64_t id, std::function<void(const snapshot::Store&)> work) override {
    pending_.emplace_back([this, id, work] {
      work(store_);
      coordinator_.OnDiskDone(id);
    });
  }

  void CatalogEpoch(std::uint64_t /*number*/) override {}
  void CatalogSize(const v1::ClusterSize& /*size*/) override {}
  void CatalogJob(const v1::CatalogEntry& /*entry*/) override {}
  void CatalogStep(const std::string& /*job*/, const v1::StepOutcome& /*outcome*/) override {}
  void ForgetJob(const std::string& /*job*/) override {}
  void Log(const LogEntry& /*entry*/) override {}

  std::deque<std::function<void()>> pending_;
  std::uint64_t last_id_ = 0;
};

TEST_F(Script, AnEpochExceedsEveryShardsAndAttachesWaitForIt) {
  const std::uint64_t attach = Say(1, kAttach);
  Join(0);
  EXPECT_EQ(Status().detail(), "waiting for shard 1");
  Join(1, /*epoch=*/9);
  Settle();
  EXPECT_TRUE(replies_[attach].attached().creator());
  EXPECT_EQ(views_[1].stamp().epoch().number(), 10);
}

TEST_F(Script, AShardOfAnOlderProtocolIsRefused) {
  EXPECT_THAT(std::string(coordinator_.OnShardHello({}).message()), HasSubstr("upgrade it"));
}

TEST_F(Script, APeerOfANewerProtocolIsRefused) {
  v1::ShardMessage::Hello hello;
  hello.set_protocol(kProtocol + 1);
  EXPECT_THAT(std::string(coordinator_.OnShardHello(hello).message()),
              HasSubstr(absl::StrCat("this shard speaks protocol ", kProtocol + 1)));
  Say(1, absl::StrCat("attach { job: 'job' protocol: ", kProtocol + 1, " }"));
  EXPECT_THAT(ErrorOf(0), HasSubstr(absl::StrCat("this trainer speaks protocol ", kProtocol + 1)));
}

TEST_F(Script, WhenTheCreatorDiesTheNextTrainerCreates) {
  Join(0);
  Join(1);
  Say(1, kAttach);
  const std::uint64_t second = Say(2, kAttach);
  Settle();
  EXPECT_FALSE(replies_.contains(second));
  Lose(1);
  Settle();
  EXPECT_TRUE(replies_[second].attached().creator());
  EXPECT_EQ(commands_[v1::Command::kDrop], 2);
  EXPECT_NE(views_[1].stamp().job_id(), views_[2].stamp().job_id());
}

TEST_F(Script, RanksMustAgreeOnEverySettingOfAGroup) {
  StartJob(absl::StrReplaceAll(kAttach, {{"SGD", "SGD_MOMENTUM"}}));
  const google::protobuf::Descriptor& group = *v1::Group::descriptor();
  for (int i = 0; i < group.field_count(); ++i) {
    const std::string& name = group.field(i)->name();
    const bool is_bool = group.field(i)->type() == google::protobuf::FieldDescriptor::TYPE_BOOL;
    const auto finish = [&](const std::string& value) {
      const std::string attempt = absl::StrCat("attempt: ", views_[1].stamp().attempt());
      return absl::StrReplaceAll(
          kFinish, {{"lr: 1", absl::StrCat(name, ": ", value)}, {"attempt: 1", attempt}});
    };
    const std::uint64_t first = Say(1, finish(is_bool ? "true" : "0.25"));
    Say(2, finish(is_bool ? "false" : "0.5"));
    Settle();
    EXPECT_THAT(ErrorOf(first), HasSubstr("disagree: " + name + " of group 0"));
  }
  EXPECT_EQ(commands_[v1::Command::kApply], 0);
}

TEST_F(Script, StatesThatNoManifestCouldHoldTogetherAreRefused) {
  StartJob();
  Lose(1);
  Lose(2);
  Say(3, kAttach);
  Settle();
  Say(3, "claim { rank: 0 world_size: 4096 }");
  const std::string state = absl::StrCat("attempt: ", views_[3].stamp().attempt(),
                                         " trainer_state: '", std::string(65 * kKiB, 'x'), "'");
  const std::uint64_t finish = Say(3, absl::StrReplaceAll(kFinish, {{"attempt: 1", state}}));
  EXPECT_THAT(ErrorOf(finish), HasSubstr("has 65.0 KiB, but the limit is 64.0 KiB"));
}

TEST_F(Script, ARepeatedFinishGetsTheRecordedOutcomeAndAppliesNothing) {
  StartJob();
  Say(1, kFinish);
  const std::uint64_t before_commit = Say(1, kFinish);
  Say(2, kFinish);
  Settle();
  const std::uint64_t after_commit = Say(1, kFinish);
  Settle();
  for (const std::uint64_t id : {before_commit, after_commit}) {
    EXPECT_EQ(replies_[id].outcome().step(), 1);
    EXPECT_EQ(replies_[id].outcome().grad_norm(), 2);  // sqrt(8 + 8) over two items.
  }
  EXPECT_EQ(commands_[v1::Command::kApply], 2);
}

TEST_F(Script, ARepeatedFinishGetsItsOutcomeAfterARestoreThatKeepsTheStep) {
  StartJob();
  Say(1, kFinish);
  Say(2, kFinish);
  Settle();
  v1::CreateSnapshotRequest create;
  create.set_job("job");
  coordinator_.CreateSnapshot(create, [](const auto& result) { EXPECT_OK(result); });
  v1::SnapshotRequest restore;
  restore.set_job("job");
  absl::Status restored = absl::UnknownError("unanswered");
  coordinator_.RestoreSnapshot(restore, [&](const auto& result) { restored = result.status(); });
  for (int round = 0; round < 3; ++round) {  // Trainers confirm the start and the end of it.
    See(1);
    See(2);
    Settle();
  }
  ASSERT_OK(restored);
  EXPECT_EQ(replies_[Say(1, kFinish)].outcome().step(), 1);
}

TEST_F(Script, ASealedStepCommitsThoughATrainerDies) {
  StartJob();
  const std::uint64_t finish = Say(1, kFinish);
  Say(2, kFinish);
  Lose(2);
  Settle();
  EXPECT_EQ(replies_[finish].outcome().step(), 1);
}

TEST_F(Script, AStepThatWaitsBehindAHoldIsVoidedByADeath) {
  StartJob();
  Say(3, R"(attach { job: "job" })");
  Say(3, "hold {}");
  const std::uint64_t finish = Say(1, kFinish);
  Say(2, kFinish);
  Lose(2);
  Lose(3);
  Settle();
  EXPECT_THAT(ErrorOf(finish), HasSubstr("rank 1 ('') was lost"));
  EXPECT_EQ(commands_[v1::Command::kSeal], 0);
  EXPECT_EQ(Status().phase(), "ready");
}

TEST_F(Script, ATrainerThatMissedAStepIsToldBeforeItCanClaim) {
  StartJob();
  Say(3, kAttach);
  Say(1, kFinish);
  Say(2, kFinish);
  Settle();
  EXPECT_THAT(ErrorOf(Say(3, "claim { rank: 1 world_size: 2 }")), HasSubstr("took a step after"));
  EXPECT_TRUE(replies_[Say(3, "claim { rank: 1 world_size: 2 }")].has_done());
}

TEST_F(Script, AReplacedRankNeverLearnsTheAttemptThatFollowsItsOwn) {
  StartJob();
  const std::uint64_t its_own = views_[2].stamp().attempt();
  Say(3, kAttach);
  Say(3, "claim { rank: 1 world_size: 2 }");
  EXPECT_GT(views_[3].stamp().attempt(), its_own);
  EXPECT_EQ(views_[2].stamp().attempt(), its_own);
}

TEST_F(Script, AWaitingStepSaysForWhomAndHowLong) {
  StartJob();
  Say(1, kFinish);
  coordinator_.SetTime(Time(std::chrono::seconds(42)));
  EXPECT_EQ(Status().detail(), "step 0 has waited 42 s for rank 1 ('')");
}

TEST_F(Script, AWriteWaitsUntilAllHaveSeenItAndBreakingOffDamagesTheJob) {
  StartJob();
  const std::uint64_t write = Say(1, "begin_write {}");
  Settle();
  See(1);
  EXPECT_FALSE(replies_.contains(write));
  See(2);
  EXPECT_TRUE(replies_[write].has_write_grant());
  Lose(1);
  Settle();
  See(2);
  EXPECT_EQ(Status().phase(), "damaged");
  EXPECT_THAT(ErrorOf(Say(2, kFinish)), HasSubstr("restore a snapshot"));
}

TEST_F(Script, AFirstStepThatWaitedBehindABrokenWriteDoesNotSaveTheDamage) {
  StartJob();
  const auto confirm = [&] {
    Settle();
    See(1);
    See(2);
  };
  Say(1, "begin_write {}");
  confirm();
  Say(1, "end_write {}");
  confirm();
  Say(3, R"(attach { job: "job" })");
  Say(3, "hold {}");
  Say(1, "begin_write {}");
  const std::string attempt = absl::StrCat("attempt: ", views_[1].stamp().attempt());
  for (const PeerId rank : {1, 2})
    Say(rank, absl::StrReplaceAll(kFinish, {{"attempt: 1", attempt}}));
  Lose(3);
  confirm();
  Lose(1);
  Settle();
  See(2);
  Settle();
  EXPECT_EQ(Status().phase(), "damaged");
  EXPECT_EQ(Status().head(), "auto-0");
}

TEST_F(Script, AStepBegunWithAnotherSlotCountIsNotInherited) {
  StartJob();
  Say(2, "take_slot { per_step: 1 until_step: 0 }");  // It stays, with no step to take.
  const std::uint64_t first = Say(1, "take_slot { per_step: 1 until_step: 5 }");
  ASSERT_TRUE(replies_[first].slot_grant().has_index());
  Say(1, "leave_slots {}");
  Say(3, kAttach);
  Settle();
  for (const PeerId peer : {1, 3}) {
    const std::uint64_t take = Say(peer, "take_slot { per_step: 3 until_step: 5 }");
    EXPECT_TRUE(replies_[take].slot_grant().has_index()) << "trainer " << peer << " got no slot";
  }
}

TEST_F(Script, ALostShardEndsEverySessionAndCall) {
  StartJob();
  absl::Status snapshot;
  v1::CreateSnapshotRequest request;
  request.set_job("job");
  coordinator_.CreateSnapshot(request, [&](const auto& result) { snapshot = result.status(); });
  coordinator_.Run();
  coordinator_.OnShardGone(1);
  Settle();
  EXPECT_TRUE(test::Fails(snapshot, absl::StatusCode::kUnavailable, "shard 1 was lost"));
  EXPECT_THAT(ErrorOf(0), HasSubstr("shard 1 was lost"));
  Join(1);
  Settle();
  EXPECT_EQ(Status().phase(), "ready");
  EXPECT_EQ(Status().head(), "auto-0");
}

TEST_F(Script, RequestsPastALimitAreRefusedAtOnce) {
  const auto error_of_attach = [&](PeerId peer, const std::string& job, int tensors = 0) {
    v1::TrainerMessage message;
    message.mutable_attach()->set_job(job);
    for (int i = 0; i < tensors; ++i) message.mutable_attach()->mutable_spec()->add_tensors();
    replies_.erase(0);
    coordinator_.OnTrainerMessage(peer, message);
    return ErrorOf(0);
  };
  EXPECT_THAT(error_of_attach(1, std::string(kMaxNameBytes + 1, 'x')), HasSubstr("80 bytes"));
  EXPECT_THAT(error_of_attach(1, "job", kMaxTensors + 1), HasSubstr("1 to 200000 tensors"));
  // With no shards, attaches wait.
  PeerId peer = 0;
  while (peer < kMaxJobs) {
    ++peer;
    ASSERT_EQ(error_of_attach(peer, absl::StrCat(peer)), "");
  }
  EXPECT_THAT(error_of_attach(++peer, "one more"), HasSubstr("at most 1024 jobs"));
  for (std::size_t i = 1; i < kMaxQueuedOperations; ++i)
    ASSERT_EQ(error_of_attach(++peer, "1"), "");
  EXPECT_THAT(error_of_attach(++peer, "1"), HasSubstr("16384 requests waiting"));
}

TEST_F(Script, AStepCountThatCouldWrapIsRefused) {
  Join(0);
  Join(1);
  Say(1, kAttach);
  Settle();
  EXPECT_THAT(ErrorOf(Say(1, "end_write { tensor_steps: 0xffffffffffffffff }")),
              HasSubstr("a step count is 18446744073709551615"));
}

TEST_F(Script, ATrainerStatePastTheLimitIsRefusedAndTheSlotStaysOpen) {
  StartJob();
  std::string finish = kFinish;
  finish.insert(finish.size() - 1,
                "trainer_state: '" + std::string(kMaxTrainerStateBytes + 1, 'x') + "'");
  EXPECT_THAT(ErrorOf(Say(1, finish)), HasSubstr("the limit is 1"));
  Say(1, kFinish);
  Say(2, kFinish);
  Settle();
  EXPECT_EQ(Status().step(), 1);
}

}  // namespace
}  // namespace paramd::server
