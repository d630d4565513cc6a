// Makes credentials for a cluster that has no authority of its own.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace paramd::transport {

// Writes ca.crt, tls.crt, tls.key and token, which serve both daemons and their callers. The
// certificate names `hosts` and loopback. The authority's key is not kept, so it signs nothing
// else. A set that is already there and names these hosts is left as it is.
//
// The caller's umask decides who may read the files.
absl::Status IssueCredentials(const std::filesystem::path& directory,
                              std::vector<std::string> hosts);

}  // namespace paramd::transport
