#include "server/coordinator/forking.h"

#include <utility>

#include "core/status.h"
#include "core/text.h"
#include "server/coordinator/saving.h"
#include "server/coordinator/snapshots.h"

namespace paramd::server {
namespace {

// If `name` is empty, this sets it to a snapshot of the present state, which it cuts if need be.
// Only the cut holds up the job's steps, and not the writing.
Task ChooseSnapshot(Job& job, std::shared_ptr<std::string> name, std::shared_ptr<Save>& cut) {
  CO_RETURN_IF_ERROR(job.CheckExists());
  if (name->empty() && !job.unloaded) {
    CO_RETURN_IF_ERROR(job.CheckUsable());
    CO_RETURN_IF_ERROR(co_await AwaitArchive(job));
    if (!HeadIsCurrent(job)) {
      cut = CutAutomatically(job);
      *name = cut->info.name();
    }
  }
  if (name->empty()) *name = job.snapshots.head();
  std::erase_if(job.being_forked, [](const auto& each) { return each.expired(); });
  job.being_forked.emplace_back(name);
  co_return absl::OkStatus();
}

absl::StatusOr<Loan> LoanOf(const Job& job, const std::shared_ptr<std::string>& name,
                            const Save* cut) {
  if (cut != nullptr) RETURN_IF_ERROR(cut->outcome.value_or(absl::OkStatus()));
  RETURN_IF_ERROR(CheckSnapshotExists(job, *name));
  const v1::SnapshotInfo& info = *FindSnapshot(job, *name);
  if (info.weights_only()) {
    return FailedPrecondition("snapshot ", Quoted(*name),
                              " has no optimizer state, so no job can go on from it");
  }
  return Loan{job.name, info, name};
}

// Whether the job is what an earlier request for the same fork has left.
bool IsUnchangedForkOf(const Job& job, const v1::SnapshotInfo& source) {
  const v1::SnapshotInfo* const head = FindSnapshot(job, job.snapshots.head());
  return head != nullptr && head->name() == source.name() &&
         head->created_unix_ms() == source.created_unix_ms() && job.state.is_new_fork() &&
         (job.unloaded || HeadIsCurrent(job));
}

}  // namespace

void LendSnapshot(Job& job, const std::string& name,
                  std::function<void(absl::StatusOr<Loan>)> done) {
  const auto chosen = std::make_shared<std::string>(name);
  const auto cut = std::make_shared<std::shared_ptr<Save>>();
  const auto lend = [&job, chosen, cut, done = std::move(done)](const absl::Status& status) {
    done(status.ok() ? LoanOf(job, chosen, cut->get()) : status);
  };
  // The snapshot may still be being written or deleted.
  const auto pass_on = [&job, lend](const absl::Status& status) {
    if (!status.ok()) return lend(status);
    job.archive.Enqueue({"forking", Nothing(), lend});
  };
  job.operations.Enqueue({"forking", ChooseSnapshot(job, chosen, *cut), pass_on});
}

Task CreateFork(Job& fork, Loan loan, v1::SnapshotInfo& head) {
  if (fork.presence != Job::Presence::kAbsent) {
    if (fork.name == loan.job || !IsUnchangedForkOf(fork, loan.info)) {
      co_return AlreadyExists("job ", Quoted(fork.name),
                              " exists already; delete it or choose another name");
    }
    head = *FindSnapshot(fork, fork.snapshots.head());
    co_return absl::OkStatus();
  }
  absl::StatusOr<v1::Manifest> manifest;
  Task copy = fork.cluster.OnDisk<absl::StatusOr<v1::Manifest>>(
      fork.name,
      [source = loan.job, snapshot = loan.info.name(), name = fork.name,
       id = fork.cluster.Random()](const snapshot::Store& store) {
        return store.Fork(source, snapshot, name, id);
      },
      manifest);
  CO_RETURN_IF_ERROR(co_await copy);
  head = manifest->info();
  fork.presence = Job::Presence::kOffline;
  fork.unloaded = true;
  fork.spec = manifest->spec();
  fork.state.set_step(head.step());
  fork.state.set_is_new_fork(true);
  if (manifest->state().has_last()) *fork.state.mutable_last() = manifest->state().last();
  *fork.snapshots.add_snapshots() = head;
  fork.snapshots.set_head(head.name());
  fork.AdoptPolicy(manifest->policy());
  fork.UpdateCatalog();
  fork.Log(Severity::kInfo,
           absl::StrCat("forked from step ", head.step(), " of job ", Quoted(loan.job)));
  co_return absl::OkStatus();
}

}  // namespace paramd::server
