// Which cluster and which job a command line means.
#pragma once

#include <string>
#include <vector>

#include "cli/commands.h"
#include "client/discovery.h"

namespace paramd::cli {

// Returns the arguments with that cluster's address and credentials.
Arguments Addressed(Arguments arguments, const client::Cluster& cluster);

// Runs the command. If it names a job, it gets the address of the cluster that has the job, and a
// run's name is replaced by its job's. An error about a missing job or snapshot suggests near
// names.
absl::StatusOr<std::string> RunLocated(Command command, Arguments arguments);

// Asks each cluster that the arguments may mean for its status. A lone cluster is waited for, and
// its failure is the result.
absl::StatusOr<std::vector<client::Sighting>> Survey(const Arguments& arguments);

// For output that has room for one cluster only, returns the only one or that at the default
// address. Otherwise the error lists them.
absl::StatusOr<v1::ClusterStatus> OnlyStatus(const std::vector<client::Sighting>& sightings);

}  // namespace paramd::cli
