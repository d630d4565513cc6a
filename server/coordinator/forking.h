// Makes a new job from a snapshot of another. coordinator.proto has the contract.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "server/coordinator/job.h"

namespace paramd::server {

// A durable snapshot, which is not deleted while a copy of this object lives.
struct Loan {
  std::string job;
  v1::SnapshotInfo info;
  std::shared_ptr<const std::string> guard;  // See Job::being_forked.
};

// An empty name means the job's present state, which is saved first unless the head holds it.
void LendSnapshot(Job& job, const std::string& name,
                  std::function<void(absl::StatusOr<Loan>)> done);

// Runs in the fork's Job::operations. `head` must outlive the task.
Task CreateFork(Job& fork, Loan loan, v1::SnapshotInfo& head);

}  // namespace paramd::server
