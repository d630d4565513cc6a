// paramctl export, which chooses between the live job and a snapshot.
#include <algorithm>
#include <functional>
#include <memory>

#include "absl/strings/match.h"
#include "cli/commands.h"
#include "cli/json.h"
#include "cli/terminal.h"
#include "client/admin.h"
#include "client/export_tokenizer.h"
#include "client/snapshot_search.h"
#include "core/snapshot/layout.h"
#include "core/status.h"
#include "core/storage.h"
#include "core/text.h"

namespace paramd::cli {
namespace {

// The cluster only says where the files are, so its job goes on undisturbed.
absl::StatusOr<client::SnapshotLocation> AskClusterForSnapshot(const Arguments& arguments) {
  ASSIGN_OR_RETURN(
      const client::Admin admin,
      client::Admin::Connect(arguments.address, arguments.patience, arguments.credentials));
  ASSIGN_OR_RETURN(const v1::ClusterStatus cluster, admin.GetStatus());
  ASSIGN_OR_RETURN(const v1::SnapshotList list, admin.ListSnapshots(arguments.job));
  client::SnapshotLocation location{cluster.snapshot_dir(), arguments.job, arguments.snapshot};
  const auto info = std::ranges::find(list.snapshots(), location.name, &v1::SnapshotInfo::name);
  if (info != list.snapshots().end()) location.created_unix_ms = info->created_unix_ms();
  const Storage& storage = StorageOf(location.folder);
  if (storage.is_file_system() &&
      !storage.Exists(snapshot::JobsDirectory(location.folder)).value_or(false)) {
    return FailedPrecondition(
        "the snapshots are in ", Printable(location.folder), ", which this process cannot read. ",
        "Run this on shard 0's machine as the daemons' user, or give --snapshot-dir");
  }
  return location;
}

absl::StatusOr<client::ExportResult> ExportChosen(const Arguments& arguments,
                                                  const client::ExportOptions& options) {
  const std::string& out = arguments.directory;
  if (!arguments.snapshot_dir.empty()) {
    auto result = client::ExportSnapshot(
        {arguments.snapshot_dir, arguments.job, arguments.snapshot}, out, options);
    const bool may_be_job = arguments.job.empty() && absl::IsNotFound(result.status()) &&
                            !client::IsCheckpoint(arguments.snapshot_dir);
    if (!may_be_job) return result;
    return NotFound(result.status().message(), "; nor was a running job of that name found");
  }
  const auto with_advice = [&](const absl::Status& status) {
    std::string advice;
    if (absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status)) {
      advice = "; without a cluster, give --snapshot-dir";
    }
    if (absl::StrContains(arguments.job, '/')) advice += "; nor is that the path of a checkpoint";
    if (client::IsCheckpoint(arguments.job)) {
      advice = "; to export the checkpoint of that name, write ./" + Printable(arguments.job);
    }
    return absl::Status(status.code(), absl::StrCat(status.message(), advice));
  };
  if (!arguments.snapshot.empty()) {
    const absl::StatusOr<client::SnapshotLocation> location = AskClusterForSnapshot(arguments);
    if (!location.ok()) return with_advice(location.status());
    return client::ExportSnapshot(*location, out, options);
  }
  const auto job = client::Job::Open({.address = arguments.address,
                                      .name = arguments.job,
                                      .patience = arguments.patience,
                                      .credentials = arguments.credentials});
  if (!job.ok()) return with_advice(job.status());
  return client::Export(**job, out, options);
}

}  // namespace

absl::StatusOr<std::string> ExportJob(const Arguments& arguments) {
  ProgressBar bar;
  client::ExportOptions options = arguments.export_options;
  if (!arguments.tokenizer_dir.empty()) {
    ASSIGN_OR_RETURN(options.tokenizer, client::ReadTokenizerFolder(arguments.tokenizer_dir));
  }
  options.verifying = std::bind_front(&ProgressBar::Show, &bar, "verifying");
  options.progress = std::bind_front(&ProgressBar::Show, &bar, "exporting");
  options.interrupt = arguments.patience.interrupt;
  ASSIGN_OR_RETURN(const client::ExportResult result, ExportChosen(arguments, options));
  if (arguments.json) {
    return Dump({{"directory", arguments.directory},
                 {"snapshot", result.snapshot.empty() ? Json() : Json(result.snapshot)},
                 {"step", result.step},
                 {"bytes", result.bytes},
                 {"files", result.files},
                 {"notes", result.notes}},
                /*indent=*/2);
  }
  std::string text = absl::StrCat(
      "Exported ", result.snapshot.empty() ? "" : "snapshot " + Quoted(result.snapshot) + " of ",
      "job ", Quoted(result.job), " to ", Printable(arguments.directory), ": step ", result.step,
      ", ", FormatBytes(result.bytes), ".\n");
  for (const std::string& note : result.notes) absl::StrAppend(&text, note, "\n");
  return text;
}

}  // namespace paramd::cli
