// paramd's command line and environment. docs/daemon.md describes them.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/daemon.h"

namespace paramd::server {

struct Flags {
  DaemonOptions daemon;
  std::string device = "cpu";
  std::string log_format = "text";
  bool only_checks = false;
  bool is_keeper = false;
  Seconds keep_memory{600};
  bool exit_with_stdin = false;
};

// Returns nothing if it has printed the help or the version.
absl::StatusOr<std::optional<Flags>> ParseFlags(int argc, char** argv);

}  // namespace paramd::server
