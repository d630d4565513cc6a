#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <type_traits>

#include "server/coordinator/coordinator.h"
#include "tests/cc/simulation/world.h"

namespace paramd::simulation {

// Stands in for server/rpc/coordinator_service.cc: feeds the real coordinator, and carries out
// its effects.
class CoordinatorDriver final : private server::Effects {
 public:
  // `catalog` outlives the process.
  CoordinatorDriver(World& world, Process& process, const server::Settings& settings,
                    server::CatalogContents& catalog);

  // Makes a one-shot call, which is never answered if the process dies.
  template <typename Request, typename Result>
  void Call(void (server::Coordinator::*method)(const Request&,
                                                const server::Coordinator::Callback<Result>&),
            const Request& request,
            std::type_identity_t<server::Coordinator::Callback<Result>> done) {
    const std::uint64_t call = ++last_call_;
    open_calls_.insert(call);
    process_.After(Duration(0), [=, this] {
      Feed([&] {
        (coordinator_.*method)(request, [=, this](absl::StatusOr<Result> result) {
          world_.journal.Trace("operator: ", request.GetTypeName(), " {",
                               request.ShortDebugString(), "}: ", result.status().ToString());
          world_.journal.Expect(Invariant::kTrueReports, open_calls_.erase(call) == 1,
                                "a call was answered twice");
          if (!is_deposed()) done(std::move(result));
        });
      });
    });
  }

  // Tells the referee what the job is said to survive, if the coordinator has missed no fault.
  void ReportSurvival();

  bool has_open_calls() const { return !open_calls_.empty(); }
  v1::ClusterStatus status() const { return coordinator_.GetStatus(); }

 private:
  struct Session {
    Socket* socket;
    bool over = false;
    std::set<std::uint64_t> unanswered;
  };

  struct Member {
    Socket* socket;
    std::uint64_t process_id;
    bool is_back = false;  // It has been heard from since its node was given up.
  };

  void Feed(const Action& event);
  void Tick();
  void CheckWaitsAreExplained();
  void AcceptTrainer(Socket& socket);
  void AcceptShard(Socket& socket);
  void OnShardMessage(Socket& socket, const v1::ShardMessage& message);
  void OnShardGone(const Socket& socket);
  void AnswerInAdvance(std::uint32_t shard, const v1::Command& command);
  bool is_deposed() const { return world_.ruling_coordinator > number_; }
  void MakeNewestTheHead();

  void SendToTrainer(server::PeerId trainer, const v1::CoordinatorMessage& message) override;
  void SendToShard(std::uint32_t shard, const v1::Command& command) override;
  void CutOffShard(std::uint32_t shard) override;
  void UseDisk(std::uint64_t id, std::function<void(const snapshot::Store&)> work) override;
  void CatalogEpoch(std::uint64_t number) override { catalog_.epoch = number; }
  void CatalogSize(const v1::ClusterSize& size) override;
  void CatalogJob(const v1::CatalogEntry& entry) override { catalog_.jobs = {entry}; }
  void CatalogStep(const std::string& job, const v1::StepOutcome& outcome) override;
  void ForgetJob(const std::string& /*job*/) override { catalog_.jobs.clear(); }
  void Log(const server::LogEntry& entry) override;

  World& world_;
  Process& process_;
  server::CatalogContents& catalog_;
  const std::uint64_t number_;  // See World::directory_owner.
  const snapshot::Store store_;
  std::map<server::PeerId, Session> sessions_;
  server::PeerId last_peer_ = 0;
  std::map<std::uint32_t, Member> members_;
  std::map<std::uint32_t, double> sum_squares_;  // From each shard's latest seal.
  std::set<std::uint64_t> enlisted_;             // The daemons in its latest epoch.
  std::set<std::uint64_t> open_calls_;
  std::uint64_t last_call_ = 0;
  Duration disk_busy_until_{};
  bool recovering_ = false;  // The next disk work is the first of a cluster epoch.
  server::Coordinator coordinator_;
};

}  // namespace paramd::simulation
