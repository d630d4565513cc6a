#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "paramd/v1/catalog.pb.h"
#include "paramd/v1/control.pb.h"
#include "paramd/v1/session.pb.h"
#include "server/log.h"
#include "server/snapshot/store.h"

namespace paramd::server {

// Names one trainer's session.
using PeerId = std::uint64_t;

// Everything that the coordinator does to the world. No effect may feed the coordinator an event
// before it returns. Messages to one receiver keep their order, and are dropped if it has left.
class Effects {
 public:
  virtual ~Effects() = default;

  virtual void SendToTrainer(PeerId trainer, const v1::CoordinatorMessage& message) = 0;
  virtual void SendToShard(std::uint32_t shard, const v1::Command& command) = 0;
  // Breaks the shard's connection. OnShardGone follows.
  virtual void CutOffShard(std::uint32_t shard) = 0;

  // UseDisk runs `work` later, off the coordinator's thread, then calls OnDiskDone(id). At most
  // kDiskThreads requests are outstanding at a time, and they may run in parallel.
  static constexpr std::size_t kDiskThreads = 4;
  virtual void UseDisk(std::uint64_t id, std::function<void(const snapshot::Store&)> work) = 0;

  // These five update the catalog.
  virtual void CatalogEpoch(std::uint64_t number) = 0;
  virtual void CatalogSize(const v1::ClusterSize& size) = 0;
  // Also drops the job's history past the entry's step.
  virtual void CatalogJob(const v1::CatalogEntry& entry) = 0;
  virtual void CatalogStep(const std::string& job, const v1::StepOutcome& outcome) = 0;
  virtual void ForgetJob(const std::string& job) = 0;

  virtual void Log(const LogEntry& entry) = 0;
};

}  // namespace paramd::server
