// The input is a script of trainers' messages and one-shot calls, for a coordinator with real
// shards. No request may get two answers. Once all trainers have gone, every call must have had
// its answer, no job may be stuck, and every job must come back after the loss of a shard.
#include <array>
#include <optional>
#include <set>

#include "absl/strings/str_replace.h"
#include "inputs.pb.h"
#include "tests/cc/fuzz/fuzzer.h"
#include "tests/cc/fuzz/mutator.h"
#include "tests/cc/fuzz/sandbox.h"
#include "tests/cc/wired/trainer.h"

namespace paramd::fuzz {
namespace {

using Event = CoordinatorScript::Event;
using server::Coordinator;
using test::WiredCluster;
using test::WiredTrainer;

constexpr std::uint32_t kShards = 2;
constexpr std::uint32_t kSpares = 1;
constexpr std::uint32_t kMostTicks = 256;  // Enough for a silent trainer to be dismissed.

// A fork stays unloaded until it is used.
bool IsUsable(const v1::JobStatus& job) {
  return job.phase() == "ready" || job.phase() == "unloaded";
}

class Player {
 public:
  Player() { cluster_.Settle(); }

  void Play(const Event& event) {
    Begin(event);
    cluster_.coordinator().Run();
    CheckStatus();
    for (std::uint32_t i = 0; !event.has_deliveries() || i < event.deliveries(); ++i) {
      if (!cluster_.Deliver()) break;
    }
  }

  // Returns the first refusal.
  absl::Status End() {
    for (std::optional<WiredTrainer>& trainer : trainers_) trainer.reset();
    cluster_.Settle();
    PARAMD_CHECK(open_calls_.empty());
    const v1::ClusterStatus before = CheckStatus();
    PARAMD_CHECK(before.ready());
    for (const v1::JobStatus& job : before.jobs()) {
      PARAMD_CHECK(IsUsable(job) || job.phase() == "damaged");
    }
    cluster_.RestartShard(0);
    cluster_.Settle();
    const v1::ClusterStatus after = CheckStatus();
    PARAMD_CHECK(after.jobs_size() == before.jobs_size());
    for (int i = 0; i < after.jobs_size(); ++i) {
      PARAMD_CHECK(after.jobs(i).name() == before.jobs(i).name());
      PARAMD_CHECK(after.jobs(i).head() == before.jobs(i).head());
      PARAMD_CHECK(IsUsable(after.jobs(i)));
    }
    return first_refusal_;
  }

 private:
  void Begin(const Event& event) {
    switch (event.kind_case()) {
      case Event::kSay:
        return Say(TrainerOf(event), event.say());
      case Event::kTrainSlot:
        return Train(TrainerOf(event), event.train_slot());
      case Event::kHangUp:
        return trainers_[event.trainer() % trainers_.size()].reset();
      case Event::kIgnoreViews:
        return TrainerOf(event).set_acknowledges(!event.ignore_views());
      case Event::kCreateSnapshot:
        return Call(&Coordinator::CreateSnapshot, event.create_snapshot());
      case Event::kVerifySnapshot:
        return Call(&Coordinator::VerifySnapshot, event.verify_snapshot());
      case Event::kRestoreSnapshot:
        return Call(&Coordinator::RestoreSnapshot, event.restore_snapshot());
      case Event::kDeleteSnapshot:
        return Call(&Coordinator::DeleteSnapshot, event.delete_snapshot());
      case Event::kDeleteJob:
        Note(cluster_.coordinator().ListSnapshots(event.delete_job().job()).status());
        return Call(&Coordinator::DeleteJob, event.delete_job());
      case Event::kForkJob:
        return Call(&Coordinator::ForkJob, event.fork_job());
      case Event::kResize:
        return Call(&Coordinator::Resize, event.resize());
      case Event::kRestartShard:
        return cluster_.RestartShard(event.restart_shard() % (kShards + kSpares));
      case Event::kTicks:
        for (std::uint32_t i = 0; i < event.ticks() % kMostTicks; ++i) cluster_.Tick();
        return;
      case Event::KIND_NOT_SET:
        return;
    }
  }

  WiredTrainer& TrainerOf(const Event& event) {
    std::optional<WiredTrainer>& trainer = trainers_[event.trainer() % trainers_.size()];
    if (!trainer) trainer.emplace(cluster_, std::bind_front(&Player::Hear, this));
    return *trainer;
  }

  void Say(WiredTrainer& trainer, v1::TrainerMessage message) {
    if (message.has_finish()) {
      const std::uint64_t attempt = trainer.view().stamp().attempt() + message.finish().attempt();
      message.mutable_finish()->set_attempt(attempt);
    }
    Send(trainer, std::move(message));
  }

  void Train(WiredTrainer& trainer, std::uint32_t slot) {
    const absl::StatusOr<v1::TrainerMessage> finish = trainer.Scatter(slot);
    Note(finish.status());
    if (finish.ok()) Send(trainer, *finish);
  }

  void Send(WiredTrainer& trainer, v1::TrainerMessage message) {
    message.set_id(++last_id_);
    open_requests_.insert(message.id());
    trainer.Send(message);
  }

  void Hear(const v1::CoordinatorMessage& message) {
    PARAMD_CHECK(message.id() == 0 || open_requests_.erase(message.id()) == 1);
    PARAMD_CHECK(v1::CoordinatorMessage().ParseFromString(message.SerializeAsString()));
    Note(FromProto(message.error()));
  }

  template <typename Request, typename Result>
  void Call(WiredCluster::Method<Request, Result> method, const Request& request) {
    open_calls_.insert(++last_id_);
    (cluster_.coordinator().*method)(request,
                                     [this, id = last_id_](const absl::StatusOr<Result>& result) {
                                       PARAMD_CHECK(open_calls_.erase(id) == 1);
                                       Note(result.status());
                                     });
  }

  void Note(const absl::Status& status) {
    CheckRefusal(status);
    first_refusal_.Update(status);
  }

  v1::ClusterStatus CheckStatus() {
    v1::ClusterStatus status;
    PARAMD_CHECK(status.ParseFromString(cluster_.coordinator().GetStatus().SerializeAsString()));
    for (const v1::ShardStatus& shard : status.shards()) {
      PARAMD_CHECK(shard.reserved_bytes() <= WiredCluster::kShardMemoryBytes);
    }
    return status;
  }

  const Sandbox sandbox_;
  std::uint64_t last_id_ = 0;
  std::set<std::uint64_t> open_requests_;
  std::set<std::uint64_t> open_calls_;
  absl::Status first_refusal_;
  WiredCluster cluster_{snapshot::Store::Open(sandbox_.root()).value(), kShards, kSpares};
  std::array<std::optional<WiredTrainer>, 3> trainers_;
};

constexpr const char* kAttach = R"(say { attach {
    job: "job" resume: true label: "a" policy { snapshot_every_steps: 2 keep_snapshots: 1 }
    spec { optimizer: ADAM group_count: 1
           tensors { name: "w" aliases: "tied" shape: [2, 3] dtype: BF16 trainable: true }
           tensors { name: "frozen" shape: 4 dtype: I8 } } } })";

constexpr const char* kRanks = R"(
    events { say { claim { rank: 0 world_size: 2 } } }
    events { trainer: 1 say { claim { rank: 1 world_size: 2 } } }
    events { train_slot: 0 }
    events { trainer: 1 train_slot: 1 deliveries: 5 }
    events { say { heartbeat { transfers: 1 } } }
    events { say { discard { count: 1 } } }
    events { train_slot: 0 }
    events { trainer: 1 say { finish {
        settings { groups { lr: 0.1 beta1: 0.9 beta2: 0.99 eps: 1e-8 } loss_scale: 1 }
        chunk_counts: [0, 0] items: 1 } } }
    events { trainer: 1 say { read_state { rank: 1 } } }
    events { ticks: 10 })";

constexpr const char* kSlots = R"(
    events { say { take_slot { per_step: 2 until_step: 9 } } }
    events { trainer: 1 say { take_slot { per_step: 2 until_step: 9 } } }
    events { train_slot: 0 }
    events { trainer: 1 train_slot: 1 deliveries: 1 }
    events { say { take_slot { per_step: 2 until_step: 9 } } }
    events { say { leave_slots { in_mid_step: true } } }
    events { trainer: 1 say { detach {} } })";

constexpr const char* kWrites = R"(
    events { say { hold {} } }
    events { trainer: 1 say { begin_write { model_fingerprint: "m" } } }
    events { say { release {} } }
    events { trainer: 1 say { end_write { tensor_steps: [3, 0] frozen_unchanged: true } } }
    events { say { routes { routes { transport: "grpc" } } } }
    events { say { claim { world_size: 1 } } }
    events { train_slot: 0 })";

constexpr const char* kCalls = R"(
    events { create_snapshot { job: "job" name: "a" } deliveries: 1 }
    events { create_snapshot { job: "job" name: "b" weights_only: true background: true } }
    events { verify_snapshot { job: "job" name: "a" } deliveries: 1 }
    events { restore_snapshot { job: "job" name: "b" weights_only: true } }
    events { restore_snapshot { job: "job" name: "auto-0" } }
    events { fork_job { job: "job" fork: "fork" snapshot: "a" } }
    events { delete_snapshot { job: "job" name: "a" } }
    events { hang_up: true }
    events { trainer: 1 hang_up: true }
    events { resize { shards: 3 } }
    events { restart_shard: 1 }
    events { delete_job { job: "job" } })";

}  // namespace

std::vector<std::string> Seeds() {
  const std::string opening = absl::StrCat("events { ", kAttach, " }", R"(
      events { say { end_write { buffers { name: "b" shape: 1 dtype: U8 data: "x" } } } }
      events { trainer: 1 )",
                                           kAttach, " }");
  std::vector<std::string> seeds;
  for (const char* rest : {kRanks, kSlots, kWrites, kCalls}) {
    seeds.push_back(Serialized<CoordinatorScript>(opening + rest));
  }
  // Names that look like paths are valid too.
  seeds.push_back(Serialized<CoordinatorScript>(absl::StrReplaceAll(
      opening + kCalls, {{R"("job")", R"("../job")"}, {R"("a")", R"("../../a")"}})));
  return seeds;
}

absl::Status Run(const std::string& input) {
  CoordinatorScript script;
  if (!script.ParseFromString(input)) return InvalidArgument("the input is no CoordinatorScript");
  Player player;
  for (const Event& event : script.events()) player.Play(event);
  return player.End();
}

std::string Mutate(const std::string& input, std::uint32_t seed) {
  return MutateAs<CoordinatorScript>(input, seed);
}

}  // namespace paramd::fuzz
