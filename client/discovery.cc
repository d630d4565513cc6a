#include "client/discovery.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>

#include "absl/strings/str_join.h"
#include "client/near_names.h"
#include "client/run_name.h"
#include "core/status.h"
#include "core/text.h"
#include "transport/security/cleartext.h"

namespace paramd::client {
namespace {

constexpr std::chrono::milliseconds kLongestLook(3000);

// This asks the kernel, and sends nothing. Another user's daemon is of use only with credentials.
bool HasDefaultDaemon(const std::optional<std::string>& credentials) {
  const absl::StatusOr<transport::Credentials> found = transport::FindCredentials(credentials);
  const bool has_credentials = !found.ok() || found->tls || found->token;
  return transport::CleartextTarget(kDefaultAddress, has_credentials).ok();
}

std::vector<std::string> JobsMeant(const Sighting& sighting, const std::string& name) {
  std::vector<std::string> jobs = JobsCalled(*sighting.status, name);
  if (!jobs.empty() || name.empty() || sighting.cluster.run != name) return jobs;
  // A script that calls `attach` names its own jobs. Jobs without trainers may be an earlier run's.
  for (const v1::JobStatus& job : sighting.status->jobs()) {
    if (job.trainable_elements() > 0 && job.trainers_size() > 0) jobs.push_back(job.name());
  }
  return jobs;
}

absl::Status NoSuchJob(const std::vector<Sighting>& sightings, const std::string& name) {
  std::string silent;
  for (const auto& [cluster, status] : sightings) {
    if (!status.ok()) {
      silent = absl::StrCat(", unless it is at ", Describe(cluster), ", which does not answer");
    } else if (!name.empty() && cluster.run == name) {
      return FailedPrecondition("run ", Quoted(name), " is not training any job now");
    }
  }
  return NotFound("there is no job ", Quoted(name), silent, SuggestJobs(sightings, name));
}

absl::Status Ambiguous(const std::vector<FoundJob>& found, const std::string& name) {
  const bool on_one_cluster = found.front().cluster.address == found.back().cluster.address;
  const std::string list = absl::StrJoin(found, ", ", [&](std::string* text, const FoundJob& job) {
    absl::StrAppend(text, Quoted(job.name), on_one_cluster ? "" : " at " + Describe(job.cluster));
  });
  if (on_one_cluster) {
    return FailedPrecondition("run ", Quoted(name),
                              " has several jobs; give one of these names: ", list);
  }
  return FailedPrecondition("several clusters have job ", Quoted(name),
                            "; choose one by its address: ", list);
}

}  // namespace

std::vector<Cluster> ListClusters(const std::string& address,
                                  const std::optional<std::string>& credentials) {
  std::vector<Cluster> clusters = RegisteredClusters();
  if (!address.empty()) {
    const auto entry = std::ranges::find(clusters, address, &Cluster::address);
    Cluster cluster = entry == clusters.end() ? Cluster{.address = address} : *entry;
    const char* const inherited = std::getenv("PARAMD_CREDENTIALS");
    if (credentials || inherited != nullptr) cluster.credentials = credentials;
    return {cluster};
  }
  if (clusters.empty() || HasDefaultDaemon(credentials)) {
    clusters.insert(clusters.begin(), {.address = kDefaultAddress, .credentials = credentials});
  }
  return clusters;
}

bool MayFindCluster(const std::string& address, const std::optional<std::string>& credentials) {
  return !address.empty() || !RegisteredClusters().empty() || HasDefaultDaemon(credentials);
}

std::string Describe(const Cluster& cluster) {
  const std::string address = Printable(cluster.address);
  return cluster.run.empty() ? address : absl::StrCat(address, " (run ", Quoted(cluster.run), ")");
}

Observer::Observer(std::string address, std::optional<std::string> credentials, Patience patience)
    : address_(std::move(address)),
      credentials_(std::move(credentials)),
      patience_(std::move(patience)) {
  patience_.timeout = patience_.connect_timeout = std::min(patience_.timeout, kLongestLook);
}

std::vector<Sighting> Observer::Look() {
  std::vector<Sighting> sightings;
  std::map<std::string, Admin> answering;
  for (const Cluster& cluster : ListClusters(address_, credentials_)) {
    absl::StatusOr<v1::ClusterStatus> status = Ask(cluster);
    if (status.ok()) answering.insert(admins_.extract(cluster.address));
    if (absl::IsDeadlineExceeded(status.status())) {
      // This drops the prefix "gave up after 3 s: ", since the caller may go on trying.
      const absl::string_view message = status.status().message();
      status = Unavailable(message.substr(message.find(": ") + 2));
    }
    sightings.push_back({cluster, std::move(status)});
  }
  admins_ = std::move(answering);
  return sightings;
}

absl::StatusOr<v1::ClusterStatus> Observer::Ask(const Cluster& cluster) {
  if (!admins_.contains(cluster.address)) {
    ASSIGN_OR_RETURN(Admin admin, Admin::Connect(cluster.address, patience_, cluster.credentials));
    admins_.emplace(cluster.address, std::move(admin));
  }
  return admins_.at(cluster.address).GetStatus();
}

absl::StatusOr<v1::History> Observer::GetHistory(const std::string& address,
                                                 const std::string& job) const {
  const auto admin = admins_.find(address);
  if (admin == admins_.end()) return Unavailable("no paramd answers at ", address);
  return admin->second.GetHistory(job);
}

std::string SuggestJobs(const std::vector<Sighting>& sightings, const std::string& name) {
  std::vector<std::string> known;
  for (const auto& [cluster, status] : sightings) {
    if (!cluster.run.empty()) known.push_back(cluster.run);
    if (!status.ok()) continue;
    for (const v1::JobStatus& job : status->jobs()) known.push_back(job.name());
  }
  return SuggestNames(name, known);
}

absl::StatusOr<FoundJob> FindJob(const std::vector<Sighting>& sightings, const std::string& name,
                                 Certainty certainty) {
  std::vector<FoundJob> found;
  for (const Sighting& sighting : sightings) {
    const absl::Status& silence = sighting.status.status();
    if (silence.ok()) {
      for (std::string& job : JobsMeant(sighting, name)) {
        found.push_back({sighting.cluster, std::move(job)});
      }
    } else if (sightings.size() == 1 || absl::IsCancelled(silence)) {
      return silence;
    } else if (certainty == Certainty::kCertain) {
      return Annotate(silence, absl::StrCat("give an address, since ", Describe(sighting.cluster),
                                            " may have a job ", Quoted(name), " too"));
    }
  }
  if (found.empty()) return NoSuchJob(sightings, name);
  if (certainty == Certainty::kLikely) {
    // A job's own name counts for more than a run's.
    if (std::ranges::count(found, name, &FoundJob::name) > 0) {
      std::erase_if(found, [&](const FoundJob& job) { return job.name != name; });
    }
    if (found[0].name == name && found[0].cluster.address == kDefaultAddress) found.resize(1);
  }
  if (found.size() > 1) return Ambiguous(found, name);
  return found[0];
}

}  // namespace paramd::client
