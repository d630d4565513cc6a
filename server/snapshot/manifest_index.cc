#include "server/snapshot/manifest_index.h"

#include "core/snapshot/manifest.h"
#include "core/status.h"

namespace paramd::snapshot {
namespace {

// An entry that has only the size and the time of the manifest's file.
absl::StatusOr<ManifestIndex::Entry> ExamineManifest(const JobPaths& paths,
                                                     const std::string& name) {
  ASSIGN_OR_RETURN(const std::filesystem::path path, paths.Manifest(name));
  ASSIGN_OR_RETURN(const auto file, paths.storage().Open(path));
  ManifestIndex::Entry entry;
  ASSIGN_OR_RETURN(entry.bytes, file->Size());
  ASSIGN_OR_RETURN(entry.modified_unix_ns, file->ModifiedUnixNs());
  return entry;
}

ManifestIndex::Entry Summarize(const v1::Manifest& manifest, ManifestIndex::Entry entry) {
  entry.info = manifest.info();
  entry.lasting_id = manifest.state().lasting_id();
  if (manifest.has_policy()) entry.policy = manifest.policy();
  for (const v1::SnapshotFile& file : manifest.files()) entry.files.push_back(file.name());
  return entry;
}

}  // namespace

absl::StatusOr<const ManifestIndex::Entries*> ManifestIndex::Refresh(const JobPaths& paths,
                                                                     const std::string& job) {
  ASSIGN_OR_RETURN(const std::vector<std::string> file_names,
                   paths.storage().ListDirectory(paths.manifests()));
  Entries& entries = EntriesOf(job);
  Entries known = std::exchange(entries, {});
  for (const std::string& file_name : file_names) {
    const std::optional<std::string> name = SnapshotOfManifest(file_name);
    if (!name) continue;
    const absl::StatusOr<Entry> found = ExamineManifest(paths, *name);
    auto earlier = known.extract(*name);
    if (!found.ok()) {
      entries[*name].status = found.status();
    } else if (earlier && earlier.mapped().status.ok() && earlier.mapped().bytes == found->bytes &&
               earlier.mapped().modified_unix_ns == found->modified_unix_ns) {
      entries.insert(std::move(earlier));
    } else if (const auto file = ReadManifest(paths, job, *name); file.ok()) {
      entries[*name] = Summarize(file->manifest, *found);
    } else {
      entries[*name].status = file.status();
    }
  }
  return &entries;
}

void ManifestIndex::Add(const JobPaths& paths, const v1::Manifest& manifest) {
  const std::string& name = manifest.info().name();
  const absl::StatusOr<Entry> found = ExamineManifest(paths, name);
  if (found.ok()) EntriesOf(manifest.job())[name] = Summarize(manifest, *found);
}

void ManifestIndex::Forget(const std::string& job) {
  const MutexLock lock(mutex_);
  jobs_.erase(job);
}

ManifestIndex::Entries& ManifestIndex::EntriesOf(const std::string& job) {
  const MutexLock lock(mutex_);
  return jobs_[job];
}

}  // namespace paramd::snapshot
