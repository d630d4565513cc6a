// What each of paramctl's commands does.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/plan.h"
#include "client/discovery.h"
#include "client/export.h"

namespace paramd::cli {

// The command line. A command reads only the fields that it declares.
struct Arguments {
  std::string address;  // Empty if none was given. A command that `needs_job` always gets one.
  std::optional<std::string> credentials;
  bool json = false;
  client::Patience patience;

  bool needs_job = false;
  client::Certainty certainty = client::Certainty::kLikely;
  std::string job;
  std::string fork;
  std::string snapshot;
  bool wait = false;
  bool watch = false;
  bool background = false;
  bool weights_only = false;
  std::uint32_t shards = 0;
  // How many snapshots of a series to keep. 0 means that the name is not a series.
  std::uint32_t keep = 0;
  std::string directory;
  std::string snapshot_dir;
  std::string tokenizer_dir;
  std::vector<std::string> hosts;
  client::ExportOptions export_options;
  PlanOptions plan_options;
};

// A command returns all of its standard output: text for people, or one JSON document. Only `top`
// and `status --watch` print by themselves.
using Command = absl::StatusOr<std::string> (*)(const Arguments& arguments);

absl::StatusOr<std::string> ShowStatus(const Arguments& arguments);
absl::StatusOr<std::string> Resize(const Arguments& arguments);

absl::StatusOr<std::string> ListJobs(const Arguments& arguments);
absl::StatusOr<std::string> ShowHistory(const Arguments& arguments);
absl::StatusOr<std::string> ForkJob(const Arguments& arguments);
absl::StatusOr<std::string> DeleteJob(const Arguments& arguments);

absl::StatusOr<std::string> CreateSnapshot(const Arguments& arguments);
absl::StatusOr<std::string> ListSnapshots(const Arguments& arguments);
absl::StatusOr<std::string> VerifySnapshot(const Arguments& arguments);
absl::StatusOr<std::string> RestoreSnapshot(const Arguments& arguments);
absl::StatusOr<std::string> CopySnapshot(const Arguments& arguments);
absl::StatusOr<std::string> DeleteSnapshot(const Arguments& arguments);

absl::StatusOr<std::string> ExportJob(const Arguments& arguments);

absl::StatusOr<std::string> ShowPlan(const Arguments& arguments);
absl::StatusOr<std::string> MakeCredentials(const Arguments& arguments);

}  // namespace paramd::cli
