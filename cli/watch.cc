#include "cli/watch.h"

#include <unistd.h>

#include <chrono>
#include <iostream>
#include <thread>

#include "absl/time/clock.h"
#include "cli/json.h"
#include "cli/locate.h"
#include "cli/reports.h"
#include "cli/terminal.h"
#include "client/waiter.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::cli {
namespace {

using namespace std::chrono_literals;
using client::Observer;
using client::Sighting;

std::string WhyNotRestored(const v1::ClusterStatus& cluster) {
  for (const v1::ShardStatus& shard : cluster.shards()) {
    if (!shard.up()) return absl::StrCat("shard ", shard.index(), " has not joined");
  }
  return cluster.ready() ? "jobs are still loading" : "the cluster is starting or stopping";
}

absl::Status CheckJobs(const v1::ClusterStatus& cluster) {
  for (const v1::JobStatus& job : cluster.jobs()) {
    if (job.phase() == "damaged") return FailedPrecondition(job.detail());
    if (job.phase() == "offline") {
      return FailedPrecondition("job ", Quoted(job.name()), " is offline: ", job.detail());
    }
  }
  return absl::OkStatus();
}

std::string Picture(const std::vector<Sighting>& sightings) {
  const std::string text = absl::FormatTime("%F %T %Z\n", absl::Now(), absl::LocalTimeZone()) +
                           ReportEach(sightings, StatusReport);
  return isatty(STDOUT_FILENO) != 0 ? InPlace(text) : text + "\n";
}

}  // namespace

absl::Status AwaitRestored(const Arguments& arguments) {
  Observer observer(arguments.address, arguments.credentials, arguments.patience);
  std::string obstacle;
  const client::Waiter waiter(arguments.patience, [&] { return obstacle; });
  return waiter.Wait([&](std::chrono::milliseconds pause) -> std::optional<absl::Status> {
    const absl::StatusOr<v1::ClusterStatus> cluster = OnlyStatus(observer.Look());
    if (cluster.ok() && cluster->restored()) return CheckJobs(*cluster);
    if (!cluster.ok() && !absl::IsUnavailable(cluster.status())) return cluster.status();
    obstacle = cluster.ok() ? WhyNotRestored(*cluster) : std::string(cluster.status().message());
    std::this_thread::sleep_for(pause);
    return std::nullopt;
  });
}

absl::Status WatchStatus(const Arguments& arguments) {
  Observer observer(arguments.address, arguments.credentials, arguments.patience);
  for (bool first = true;; first = false) {
    const std::vector<Sighting> sightings = observer.Look();
    if (!CheckInterrupt().ok()) return absl::OkStatus();
    const absl::StatusOr<v1::ClusterStatus> cluster = OnlyStatus(sightings);
    const bool may_pass = !first && absl::IsUnavailable(cluster.status());
    const bool shows_several = sightings.size() > 1 && !arguments.json;
    if (!cluster.ok() && !may_pass && !shows_several) return cluster.status();
    if (!arguments.json) {
      std::cout << Picture(sightings);
    } else if (cluster.ok()) {
      std::cout << Dump(ToJson(*cluster), /*indent=*/-1);
    } else {
      Tell(std::string(cluster.status().message()));
    }
    if (!(std::cout << std::flush)) return Unavailable("cannot write to standard output");
    for (auto left = 1000ms; left > 0ms && CheckInterrupt().ok(); left -= 50ms) {
      std::this_thread::sleep_for(50ms);
    }
  }
}

}  // namespace paramd::cli
