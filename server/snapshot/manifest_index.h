#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/mutex.h"
#include "core/snapshot/layout.h"

namespace paramd::snapshot {

// Caches the fields of each manifest that listing and sweeping need, so that a manifest is parsed
// again only if its file has changed. Calls for one job must not overlap.
class ManifestIndex {
 public:
  struct Entry {
    absl::Status status;  // If not OK, the manifest is unreadable, and the rest is empty.
    v1::SnapshotInfo info;
    std::optional<v1::JobPolicy> policy;
    std::uint64_t lasting_id = 0;
    std::vector<std::string> files;
    // The size and modification time of the manifest's file.
    std::uint64_t bytes = 0;
    std::int64_t modified_unix_ns = 0;
  };
  using Entries = std::map<std::string, Entry>;  // By the snapshot's name.

  // Returns the job's manifests as they are on the disk. The result is valid until the next call
  // for that job.
  absl::StatusOr<const Entries*> Refresh(const JobPaths& paths, const std::string& job);

  // Adds a manifest that was just written, so that Refresh need not parse it.
  void Add(const JobPaths& paths, const v1::Manifest& manifest);
  void Forget(const std::string& job);

 private:
  Entries& EntriesOf(const std::string& job);

  Mutex mutex_;
  std::map<std::string, Entries> jobs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace paramd::snapshot
