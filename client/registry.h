// The clusters that this user has started on this machine, so that they can be found without an
// address. Each has a file in a folder that only the user can enter: $PARAMD_REGISTRY, or else
// /tmp/paramd-<user id>. A file counts only while its writer holds a lock on it.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/unique_fd.h"

namespace paramd::client {

// How to reach a cluster.
struct Cluster {
  std::string address;                     // Shard 0's HOST:PORT.
  std::optional<std::string> credentials;  // A directory, as in JobOptions.
  std::string run;                         // The name that paramd-run printed, if it started it.
};

// Keeps a cluster in the registry until it is destroyed or its process ends. A forked child should
// destroy its copy, which leaves the parent's registration in force.
class Registration {
 public:
  static absl::StatusOr<Registration> Create(const Cluster& cluster);

  Registration(Registration&&) = default;
  ~Registration();

 private:
  Registration(std::filesystem::path path, UniqueFd lock);

  std::filesystem::path path_;
  UniqueFd lock_;
  pid_t creator_;
};

// Returns the clusters that were registered in this network namespace, oldest first. It removes the
// files of dead processes, and trusts nothing in a folder that others could have written to.
std::vector<Cluster> RegisteredClusters();

}  // namespace paramd::client
