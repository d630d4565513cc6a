#include "server/coordinator/frozen_files.h"

#include "core/limits.h"
#include "server/coordinator/snapshots.h"

namespace paramd::server {
namespace {

// Reading a large frozen model for each snapshot would cost far more than writing its adapters.
constexpr std::uint64_t kAlwaysReadBytes = 64 * kMiB;
constexpr Seconds kLongestUnread = std::chrono::hours(1);

}  // namespace

std::vector<v1::SnapshotFile> FrozenFilesOf(const v1::Manifest& manifest) {
  std::vector<v1::SnapshotFile> files;
  for (const v1::SnapshotFile& file : manifest.files()) {
    if (file.content() == v1::SnapshotFile::FROZEN) files.push_back(file);
  }
  return files;
}

Task CheckFrozenFiles(Job& job, std::vector<v1::SnapshotFile>& files) {
  if (files.empty()) co_return absl::OkStatus();
  using Files = absl::StatusOr<std::vector<v1::SnapshotFile>>;
  Files found;
  Task examine = job.cluster.OnDisk<Files>(
      job.name,
      [name = job.name, files](const snapshot::Store& store) { return store.Examine(name, files); },
      found);
  CO_RETURN_IF_ERROR(co_await examine);
  std::uint64_t bytes = 0;
  for (const v1::SnapshotFile& file : files) bytes += file.bytes();
  const auto time_of = &v1::SnapshotFile::modified_unix_ns;
  if (bytes > kAlwaysReadBytes && std::ranges::equal(files, *found, {}, time_of, time_of) &&
      job.cluster.uptime() - job.frozen_read_at < kLongestUnread) {
    co_return absl::OkStatus();
  }
  Task verify = VerifyFiles(job, files);
  CO_RETURN_IF_ERROR(co_await verify);
  files = *std::move(found);
  job.frozen_read_at = job.cluster.uptime();
  co_return absl::OkStatus();
}

void DistrustFrozenFiles(Job& job) {
  job.frozen_files.reset();
  // A snapshot that is being written may still pass the files on, so the next check must read them.
  job.frozen_read_at = -kLongestUnread;
}

}  // namespace paramd::server
