#include "cli/watch.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <thread>

#include "absl/time/clock.h"
#include "cli/json.h"
#include "cli/reports.h"
#include "cli/terminal.h"
#include "client/waiter.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::cli {
namespace {

using namespace std::chrono_literals;
using client::Admin;

// Asks for the status without waiting long, and connects again after a failure.
class Observer {
 public:
  explicit Observer(Arguments arguments) : arguments_(std::move(arguments)) {
    client::Patience& patience = arguments_.patience;
    patience.timeout = patience.connect_timeout = std::min(patience.timeout, 3000ms);
  }

  absl::StatusOr<v1::ClusterStatus> Look() {
    absl::StatusOr<v1::ClusterStatus> cluster = Ask();
    if (cluster.ok()) return cluster;
    admin_.reset();
    if (!absl::IsDeadlineExceeded(cluster.status())) return cluster;
    // Drops the prefix "gave up after 3 s: ", since the caller goes on trying.
    const absl::string_view message = cluster.status().message();
    return Unavailable(message.substr(message.find(": ") + 2));
  }

 private:
  absl::StatusOr<v1::ClusterStatus> Ask() {
    if (!admin_) {
      ASSIGN_OR_RETURN(
          admin_, Admin::Connect(arguments_.address, arguments_.patience, arguments_.credentials));
    }
    return admin_->GetStatus();
  }

  Arguments arguments_;
  std::optional<Admin> admin_;
};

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

std::string Picture(const absl::StatusOr<v1::ClusterStatus>& cluster) {
  const std::string text =
      absl::FormatTime("%F %T %Z\n", absl::Now(), absl::LocalTimeZone()) +
      (cluster.ok() ? StatusReport(*cluster)
                    : Printable(std::string(cluster.status().message())) + "\n");
  return isatty(STDOUT_FILENO) != 0 ? InPlace(text) : text + "\n";
}

}  // namespace

absl::Status AwaitRestored(const Arguments& arguments) {
  Observer observer(arguments);
  std::string obstacle;
  const client::Waiter waiter(arguments.patience, [&] { return obstacle; });
  return waiter.Wait([&](std::chrono::milliseconds pause) -> std::optional<absl::Status> {
    const absl::StatusOr<v1::ClusterStatus> cluster = observer.Look();
    if (cluster.ok() && cluster->restored()) return CheckJobs(*cluster);
    if (!cluster.ok() && !absl::IsUnavailable(cluster.status())) return cluster.status();
    obstacle = cluster.ok() ? WhyNotRestored(*cluster) : std::string(cluster.status().message());
    std::this_thread::sleep_for(pause);
    return std::nullopt;
  });
}

absl::Status WatchStatus(const Arguments& arguments) {
  Observer observer(arguments);
  for (bool first = true;; first = false) {
    const absl::StatusOr<v1::ClusterStatus> cluster = observer.Look();
    if (!CheckInterrupt().ok()) return absl::OkStatus();
    if (!cluster.ok() && (first || !absl::IsUnavailable(cluster.status()))) return cluster.status();
    if (!arguments.json) {
      std::cout << Picture(cluster);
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
