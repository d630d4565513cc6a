#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/coordinator/coordinator.h"

namespace rocksdb {
class DB;
}

namespace paramd::server {

// The coordinator's records in RocksDB: the epoch, the jobs with their snapshot index, and each
// job's latest steps. No weight depends on it, since snapshots describe themselves. Thread-safe.
class Catalog {
 public:
  static constexpr std::uint64_t kHistorySteps = 1000;

  // A missing catalog is created. So is a damaged one, after it has been moved aside.
  static absl::StatusOr<std::unique_ptr<Catalog>> Open(const std::filesystem::path& directory);
  ~Catalog();

  absl::StatusOr<Recollection> Recall() const;
  absl::StatusOr<v1::History> History(const std::string& job) const;

  // The first two wait for the disk. The others survive the process, but maybe not the machine.
  absl::Status PutEpoch(std::uint64_t number);
  absl::Status PutSize(const v1::ClusterSize& size);
  absl::Status PutJob(const v1::CatalogEntry& entry);  // Drops the history past its step.
  absl::Status PutStep(const std::string& job, const v1::StepOutcome& outcome);
  absl::Status DeleteJob(const std::string& job);

 private:
  explicit Catalog(std::unique_ptr<rocksdb::DB> db);

  static absl::StatusOr<std::unique_ptr<Catalog>> OpenIntact(
      const std::filesystem::path& directory);

  std::unique_ptr<rocksdb::DB> db_;
};

}  // namespace paramd::server
