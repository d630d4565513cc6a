#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "core/mutex.h"
#include "server/coordinator/coordinator.h"

namespace rocksdb {
class DB;
class WriteBatch;
}  // namespace rocksdb

namespace paramd::server {

// The coordinator's records in RocksDB: the epoch, the jobs with their snapshot index, and each
// job's latest steps. No weight depends on it, since snapshots describe themselves. Thread-safe.
//
// It outlasts a full or failing disk. The write that first fails returns the error. From then on
// the records are kept in memory, and written as soon as the disk takes them. Only the step history
// of the jobs that changed meanwhile is lost.
class Catalog {
 public:
  static constexpr std::uint64_t kHistorySteps = 1000;

  // Creates the catalog if it is missing. A damaged one is moved aside and replaced.
  static absl::StatusOr<std::unique_ptr<Catalog>> Open(const std::filesystem::path& directory);
  ~Catalog();

  const std::filesystem::path& directory() const { return directory_; }

  absl::StatusOr<CatalogContents> Contents() const;
  // The id of the snapshot directory that holds the jobs, or empty if none was recorded.
  std::string snapshot_dir_id() const;
  absl::StatusOr<v1::History> History(const std::string& job) const;

  // PutSnapshotDirId, PutEpoch and PutSize sync the disk. What the other three write survives a
  // crash of the process, but maybe not of the machine.
  absl::Status PutSnapshotDirId(const std::string& id);
  absl::Status PutEpoch(std::uint64_t number);
  absl::Status PutSize(const v1::ClusterSize& size);
  absl::Status PutJob(const v1::CatalogEntry& entry);  // Drops the history past its step.
  absl::Status PutStep(const std::string& job, const v1::StepOutcome& outcome);
  absl::Status DeleteJob(const std::string& job);

 private:
  // Everything in the catalog except the step history.
  struct Records {
    std::string snapshot_dir_id;
    std::uint64_t epoch = 0;
    v1::ClusterSize size;
    std::map<std::string, v1::CatalogEntry> jobs;
  };

  explicit Catalog(std::filesystem::path directory);

  static absl::StatusOr<Records> ReadRecords(rocksdb::DB& db);
  absl::Status Load() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status MoveAside(const absl::Status& damage) const;
  // Writes a change that `records_` already has. `job` is empty for the cluster's own records. With
  // `may_drop`, the batch is dropped if it would have to wait for RocksDB to flush.
  absl::Status Write(rocksdb::WriteBatch& batch, const std::string& job, bool may_drop = false)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Opens the database again, and writes what it has missed.
  absl::Status CatchUp() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::filesystem::path directory_;

  mutable Mutex mutex_;
  Records records_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<rocksdb::DB> db_ ABSL_GUARDED_BY(mutex_);  // Null while the disk fails.
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);             // Why `db_` is null.
  std::set<std::string> missed_jobs_ ABSL_GUARDED_BY(mutex_);
  std::chrono::steady_clock::time_point next_try_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace paramd::server
