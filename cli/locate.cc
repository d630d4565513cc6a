#include "cli/locate.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "client/near_names.h"
#include "client/run_name.h"
#include "client/snapshot_search.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::cli {
namespace {

using client::Cluster;
using client::Sighting;

std::vector<Sighting> LookOnce(const Arguments& arguments) {
  return client::Observer(arguments.address, arguments.credentials, arguments.patience).Look();
}

// Says why the default address was tried, to a user who expected a run to be found.
absl::Status ExplainIfNoRun(const absl::Status& status, const Arguments& given,
                            const Cluster& tried) {
  const bool was_last_resort = given.address.empty() && tried.address == client::kDefaultAddress;
  if (!was_last_resort || !absl::IsDeadlineExceeded(status) ||
      !absl::StrContains(status.message(), "no paramd answers")) {
    return status;
  }
  return DeadlineExceeded(status.message(), "; no run of yours was found on this machine");
}

// `arguments.job` is the name of a run, which must go on meaning that run's own job.
absl::Status CheckForkLeavesRunAlone(const Arguments& arguments) {
  v1::ClusterStatus with_fork;
  with_fork.add_jobs()->set_name(arguments.fork);
  if (client::JobsCalled(with_fork, arguments.job).empty()) return absl::OkStatus();
  return InvalidArgument("a job named ", Quoted(arguments.fork), " would be taken for that of run ",
                         Quoted(arguments.job), "; choose another name");
}

// Whether `export` was given a snapshot's path in place of a job. A path needs a slash. A live job
// comes first even so, since it may be named after its output folder, as in "./results".
bool IsSnapshotPath(const Arguments& arguments) {
  const std::string& name = arguments.job;
  if (name.starts_with("s3://")) return true;
  const bool may_be_path = name.starts_with("./") || name.starts_with("../") ||
                           (absl::StrContains(name, '/') && client::IsCheckpoint(name));
  if (!may_be_path) return false;
  if (!client::MayFindCluster(arguments.address, arguments.credentials)) return true;
  return std::ranges::none_of(LookOnce(arguments), [&](const Sighting& each) {
    return each.status.ok() && !client::JobsCalled(*each.status, name).empty();
  });
}

absl::StatusOr<std::string> RunOn(const Cluster& cluster, Command command,
                                  const Arguments& arguments) {
  absl::StatusOr<std::string> output = command(Addressed(arguments, cluster));
  if (!absl::IsNotFound(output.status()) || arguments.snapshot.empty()) return output;

  const auto admin =
      client::Admin::Connect(cluster.address, arguments.patience, cluster.credentials);
  const auto list = admin.ok() ? admin->ListSnapshots(arguments.job) : admin.status();
  if (!list.ok()) return output;
  std::vector<std::string> names;
  for (const v1::SnapshotInfo& info : list->snapshots()) names.push_back(info.name());
  if (std::ranges::count(names, arguments.snapshot) > 0) return output;
  return NotFound(output.status().message(), client::SuggestNames(arguments.snapshot, names));
}

}  // namespace

Arguments Addressed(Arguments arguments, const Cluster& cluster) {
  arguments.address = cluster.address;
  arguments.credentials = cluster.credentials;
  return arguments;
}

absl::StatusOr<std::string> RunLocated(Command command, Arguments arguments) {
  if (!arguments.needs_job) return command(arguments);
  const std::vector<Cluster> clusters =
      client::ListClusters(arguments.address, arguments.credentials);
  if (command == ExportJob && arguments.snapshot_dir.empty() && IsSnapshotPath(arguments)) {
    arguments.snapshot_dir = std::exchange(arguments.job, "");
  }
  if (!arguments.snapshot_dir.empty()) return command(Addressed(arguments, clusters[0]));

  // A lone cluster gets the command at once, since it knows best what to wait for.
  absl::Status missing;
  if (clusters.size() == 1) {
    absl::StatusOr<std::string> output = RunOn(clusters[0], command, arguments);
    if (output.ok()) return output;
    missing = ExplainIfNoRun(output.status(), arguments, clusters[0]);
    if (!absl::IsNotFound(missing)) return missing;
  }
  const std::vector<Sighting> sightings = LookOnce(arguments);
  const auto job = client::FindJob(sightings, arguments.job, arguments.certainty);
  if (!missing.ok() && job.ok() && job->name == arguments.job) return missing;
  if (!missing.ok() && absl::IsNotFound(job.status())) {
    return NotFound(missing.message(), client::SuggestJobs(sightings, arguments.job));
  }
  RETURN_IF_ERROR(job.status());
  if (job->name != arguments.job) RETURN_IF_ERROR(CheckForkLeavesRunAlone(arguments));
  arguments.job = job->name;
  return RunOn(job->cluster, command, arguments);
}

absl::StatusOr<std::vector<Sighting>> Survey(const Arguments& arguments) {
  const std::vector<Cluster> clusters =
      client::ListClusters(arguments.address, arguments.credentials);
  if (clusters.size() > 1) {
    std::vector<Sighting> sightings = LookOnce(arguments);
    RETURN_IF_ERROR(arguments.patience.interrupt());
    if (std::ranges::any_of(sightings, [](const Sighting& each) { return each.status.ok(); })) {
      return sightings;
    }
    return sightings[0].status.status();
  }
  const Cluster& cluster = clusters[0];
  const auto admin =
      client::Admin::Connect(cluster.address, arguments.patience, cluster.credentials);
  RETURN_IF_ERROR(ExplainIfNoRun(admin.status(), arguments, cluster));
  ASSIGN_OR_RETURN(v1::ClusterStatus status, admin->GetStatus());
  return std::vector<Sighting>{{cluster, std::move(status)}};
}

absl::StatusOr<v1::ClusterStatus> OnlyStatus(const std::vector<Sighting>& sightings) {
  if (sightings.size() == 1 || sightings[0].cluster.address == client::kDefaultAddress) {
    return sightings[0].status;
  }
  return FailedPrecondition(
      "there are several local clusters; choose one with --address: ",
      absl::StrJoin(sightings, ", ", [](std::string* text, const Sighting& each) {
        text->append(Describe(each.cluster));
      }));
}

}  // namespace paramd::cli
