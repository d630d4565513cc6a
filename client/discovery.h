// Finds clusters and jobs for a user who has given no address, or only a run's name.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "client/admin.h"
#include "client/registry.h"

namespace paramd::client {

// Where a daemon listens unless it is told otherwise.
inline constexpr const char* kDefaultAddress = "127.0.0.1:7070";

// Returns the cluster at `address`, if that is not empty. Otherwise it returns the registered
// clusters, after the one at kDefaultAddress if something listens there or none is registered. So
// the result is never empty. A registered cluster comes with its own credentials, unless the user
// has given both an address and others.
std::vector<Cluster> ListClusters(const std::string& address,
                                  const std::optional<std::string>& credentials);

// False if ListClusters could only name kDefaultAddress, where nothing listens. It sends nothing.
bool MayFindCluster(const std::string& address, const std::optional<std::string>& credentials);

// For example "127.0.0.1:4000 (run 'run1')".
std::string Describe(const Cluster& cluster);

// What a cluster answered when it was asked for its status.
struct Sighting {
  Cluster cluster;
  absl::StatusOr<v1::ClusterStatus> status;
};

// Asks clusters how they are, again and again. A cluster that takes more than a few seconds counts
// as UNAVAILABLE, and is dialled anew the next time.
class Observer {
 public:
  // The first two arguments are those of ListClusters.
  Observer(std::string address, std::optional<std::string> credentials, Patience patience);

  // Each call lists the clusters anew.
  std::vector<Sighting> Look();
  // The cluster at `address` must have answered the latest Look.
  absl::StatusOr<v1::History> GetHistory(const std::string& address, const std::string& job) const;

 private:
  absl::StatusOr<v1::ClusterStatus> Ask(const Cluster& cluster);

  std::string address_;
  std::optional<std::string> credentials_;
  Patience patience_;
  std::map<std::string, Admin> admins_;  // The keys are addresses.
};

// Like SuggestNames, with the names of the jobs and the runs.
std::string SuggestJobs(const std::vector<Sighting>& sightings, const std::string& name);

struct FoundJob {
  Cluster cluster;
  std::string name;
};

// How sure FindJob must be that the user means this job.
enum class Certainty : std::uint8_t {
  kLikely,   // The cluster at kDefaultAddress comes first, and silent clusters are passed over.
  kCertain,  // Every cluster must have answered, and only one may have the job.
};

// Finds the job that has this name, or else the one that a run of this name trains. If there is
// none, NOT_FOUND suggests near names. If there are several, or the run trains none, the error is
// FAILED_PRECONDITION.
absl::StatusOr<FoundJob> FindJob(const std::vector<Sighting>& sightings, const std::string& name,
                                 Certainty certainty = Certainty::kLikely);

}  // namespace paramd::client
