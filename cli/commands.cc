#include "cli/commands.h"

#include <sys/stat.h>

#include <algorithm>
#include <chrono>
#include <memory>

#include "cli/json.h"
#include "cli/locate.h"
#include "cli/reports.h"
#include "cli/series.h"
#include "cli/terminal.h"
#include "cli/watch.h"
#include "client/admin.h"
#include "client/job.h"
#include "client/snapshot_search.h"
#include "core/snapshot/portable.h"
#include "core/status.h"
#include "core/text.h"
#include "transport/security/issue.h"

namespace paramd::cli {
namespace {

using client::Admin;

absl::StatusOr<Admin> Connect(const Arguments& arguments) {
  return Admin::Connect(arguments.address, arguments.patience, arguments.credentials);
}

// Like Connect, but a call that waits for long work shows a progress bar.
absl::StatusOr<Admin> ConnectWithProgress(const Arguments& arguments) {
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kRefresh(200);
  const auto bar = std::make_shared<ProgressBar>();
  if (!bar->enabled()) return Connect(arguments);
  ASSIGN_OR_RETURN(const Admin observer, Connect(arguments));
  client::Patience patience = arguments.patience;
  patience.interrupt = [&arguments, observer, bar, due = std::make_shared<Clock::time_point>()] {
    if (Clock::now() < *due) return arguments.patience.interrupt();
    const v1::ClusterStatus cluster = observer.PeekStatus().value_or(v1::ClusterStatus());
    *due = Clock::now() + kRefresh;
    for (const v1::JobStatus& job : cluster.jobs()) {
      if (job.progress().empty() || (!arguments.job.empty() && job.name() != arguments.job))
        continue;
      const v1::Progress& latest = *job.progress().rbegin();
      if (latest.total_bytes() == 0) continue;
      bar->Show(latest.activity(), latest.done_bytes(), latest.total_bytes());
      break;
    }
    return arguments.patience.interrupt();
  };
  return Admin::Connect(arguments.address, std::move(patience), arguments.credentials);
}

std::string Answer(const Arguments& arguments, const Json& json, const std::string& text) {
  return arguments.json ? Dump(json, /*indent=*/2) : text;
}

std::string SnapshotAnswer(const Arguments& arguments, const char* verb,
                           const v1::SnapshotInfo& info) {
  return Answer(arguments, ToJson(info),
                absl::StrCat(verb, " snapshot ", Quoted(info.name()), " of job ",
                             Quoted(arguments.job), ": step ", info.step(),
                             info.bytes() == 0 ? "" : ", " + FormatBytes(info.bytes()), ".\n"));
}

}  // namespace

absl::StatusOr<std::string> ShowStatus(const Arguments& arguments) {
  if (arguments.wait) RETURN_IF_ERROR(AwaitRestored(arguments));
  if (arguments.watch) {
    RETURN_IF_ERROR(WatchStatus(arguments));
    return "";
  }
  ASSIGN_OR_RETURN(const std::vector<client::Sighting> sightings, Survey(arguments));
  if (!arguments.json) return ReportEach(sightings, StatusReport);
  ASSIGN_OR_RETURN(const v1::ClusterStatus cluster, OnlyStatus(sightings));
  return Dump(ToJson(cluster), /*indent=*/2);
}

absl::StatusOr<std::string> Resize(const Arguments& arguments) {
  // A local run is never meant by default, since its launcher decides how many shards it has.
  const client::Cluster cluster =
      client::ListClusters(arguments.address.empty() ? client::kDefaultAddress : arguments.address,
                           arguments.credentials)[0];
  const Arguments addressed = Addressed(arguments, cluster);
  ASSIGN_OR_RETURN(const Admin admin, ConnectWithProgress(addressed));
  RETURN_IF_ERROR(admin.Resize(arguments.shards));
  return Answer(arguments, {{"shards", arguments.shards}},
                absl::StrCat("The cluster has ", arguments.shards,
                             arguments.shards == 1 ? " shard.\n" : " shards.\n"));
}

absl::StatusOr<std::string> ListJobs(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const std::vector<client::Sighting> sightings, Survey(arguments));
  if (!arguments.json) return ReportEach(sightings, JobsReport);
  Json jobs = Json::array();
  for (const client::Sighting& sighting : sightings) {
    RETURN_IF_ERROR(sighting.status.status());  // A script could not tell that some are missing.
    for (const v1::JobStatus& job : sighting.status->jobs()) jobs.push_back(ToJson(job));
  }
  return Dump({{"jobs", jobs}}, /*indent=*/2);
}

absl::StatusOr<std::string> ShowHistory(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Admin admin, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::History history, admin.GetHistory(arguments.job));
  if (arguments.json) return Dump(ToJson(history), /*indent=*/2);
  ASSIGN_OR_RETURN(const v1::ClusterStatus cluster, admin.GetStatus());
  const auto job = std::ranges::find(cluster.jobs(), arguments.job, &v1::JobStatus::name);
  return HistoryReport(history, job == cluster.jobs().end() ? v1::JobStatus() : *job);
}

absl::StatusOr<std::string> ForkJob(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Admin admin, ConnectWithProgress(arguments));
  ASSIGN_OR_RETURN(const v1::SnapshotInfo head,
                   admin.ForkJob(arguments.job, arguments.fork, arguments.snapshot));
  return Answer(arguments, ToJson(head),
                absl::StrCat("Forked job ", Quoted(arguments.job), " at step ", head.step(), " as ",
                             Quoted(arguments.fork), ".\n"));
}

absl::StatusOr<std::string> DeleteJob(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Admin admin, Connect(arguments));
  RETURN_IF_ERROR(admin.DeleteJob(arguments.job));
  return Answer(arguments, {{"deleted", arguments.job}},
                absl::StrCat("Deleted job ", Quoted(arguments.job), " and its snapshots.\n"));
}

absl::StatusOr<std::string> CreateSnapshot(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Admin admin, ConnectWithProgress(arguments));
  const bool is_series = arguments.keep > 0;
  const std::string name = is_series ? NextInSeries(arguments.snapshot) : arguments.snapshot;
  ASSIGN_OR_RETURN(
      const v1::SnapshotInfo info,
      admin.CreateSnapshot(arguments.job, name, !arguments.background, arguments.weights_only));
  if (is_series) {
    ASSIGN_OR_RETURN(const v1::SnapshotList list, admin.ListSnapshots(arguments.job));
    for (const std::string& old : SurplusOfSeries(list, arguments.snapshot, name, arguments.keep)) {
      RETURN_IF_ERROR(Annotate(admin.DeleteSnapshot(arguments.job, old),
                               "created " + Quoted(name) + ", but cannot delete " + Quoted(old)));
    }
  }
  return SnapshotAnswer(arguments, arguments.background ? "Started" : "Created", info);
}

absl::StatusOr<std::string> ListSnapshots(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Admin admin, Connect(arguments));
  ASSIGN_OR_RETURN(const v1::SnapshotList list, admin.ListSnapshots(arguments.job));
  return Answer(arguments, ToJson(list), SnapshotsReport(list));
}

absl::StatusOr<std::string> VerifySnapshot(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Admin admin, ConnectWithProgress(arguments));
  ASSIGN_OR_RETURN(const v1::SnapshotInfo info,
                   admin.VerifySnapshot(arguments.job, arguments.snapshot));
  return SnapshotAnswer(arguments, "Verified", info);
}

absl::StatusOr<std::string> RestoreSnapshot(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Admin admin, ConnectWithProgress(arguments));
  ASSIGN_OR_RETURN(
      const v1::SnapshotInfo info,
      admin.RestoreSnapshot(arguments.job, arguments.snapshot, arguments.weights_only));
  return SnapshotAnswer(arguments, arguments.weights_only ? "Restored the weights of" : "Restored",
                        info);
}

absl::StatusOr<std::string> CopySnapshot(const Arguments& arguments) {
  std::string root = arguments.snapshot_dir;
  if (root.empty()) {
    ASSIGN_OR_RETURN(const Admin admin, Connect(arguments));
    ASSIGN_OR_RETURN(const v1::ClusterStatus cluster, admin.GetStatus());
    root = cluster.snapshot_dir();
  }
  ASSIGN_OR_RETURN(const client::StoredJob job, client::FindStoredJob(root, arguments.job));
  RETURN_IF_ERROR(
      snapshot::CopyPortable(job.snapshot_dir, job.name, arguments.snapshot, arguments.directory));
  return Answer(arguments, {{"directory", arguments.directory}},
                absl::StrCat("Copied snapshot ", Quoted(arguments.snapshot), " of job ",
                             Quoted(job.name), " to ", Printable(arguments.directory), ".\n"));
}

absl::StatusOr<std::string> DeleteSnapshot(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Admin admin, Connect(arguments));
  RETURN_IF_ERROR(admin.DeleteSnapshot(arguments.job, arguments.snapshot));
  return Answer(arguments, {{"deleted", arguments.snapshot}},
                absl::StrCat("Deleted snapshot ", Quoted(arguments.snapshot), " of job ",
                             Quoted(arguments.job), ".\n"));
}

absl::StatusOr<std::string> ShowPlan(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Plan plan, MakePlan(arguments.directory, arguments.plan_options));
  return Answer(arguments, ToJson(plan), PlanReport(plan));
}

absl::StatusOr<std::string> MakeCredentials(const Arguments& arguments) {
  umask(S_IRWXG | S_IRWXO);
  RETURN_IF_ERROR(transport::IssueCredentials(arguments.directory, arguments.hosts));
  return Answer(arguments, {{"directory", arguments.directory}},
                absl::StrCat("The credentials are in ", Printable(arguments.directory), ".\n"));
}

}  // namespace paramd::cli
