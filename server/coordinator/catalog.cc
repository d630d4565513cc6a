#include "server/coordinator/catalog.h"

#include <limits>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "core/file.h"
#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"
#include "rocksdb/db.h"
#include "rocksdb/write_batch.h"

namespace paramd::server {
namespace {

constexpr const char* kFormatKey = "format";
constexpr const char* kFormat = "1";
constexpr const char* kEpochKey = "epoch";
constexpr const char* kSizeKey = "size";
constexpr const char* kJobPrefix = "job/";
constexpr std::uint64_t kLastStep = std::numeric_limits<std::uint64_t>::max();

std::string JobKey(const std::string& job) { return kJobPrefix + job; }

// In hexadecimal, so that no job's prefix begins another's.
std::string StepPrefix(const std::string& job) {
  return absl::StrCat("step/", absl::BytesToHexString(job), "/");
}

std::string StepKey(const std::string& job, std::uint64_t step) {
  return absl::StrFormat("%s%016x", StepPrefix(job), step);
}

absl::Status Convert(const rocksdb::Status& status) {
  if (status.ok()) return absl::OkStatus();
  // A full or forbidden disk is no damage, and a new catalog would fare no better.
  const bool is_damage = !status.IsIOError() || status.IsPathNotFound();
  return {is_damage ? absl::StatusCode::kDataLoss : absl::StatusCode::kUnavailable,
          "catalog: " + status.ToString()};
}

rocksdb::WriteOptions Synced() {
  rocksdb::WriteOptions options;
  options.sync = true;
  return options;
}

template <typename Message>
absl::StatusOr<std::vector<Message>> ReadAll(rocksdb::DB& db, const std::string& prefix) {
  std::vector<Message> messages;
  const std::unique_ptr<rocksdb::Iterator> entry(db.NewIterator({}));
  for (entry->Seek(prefix); entry->Valid() && entry->key().starts_with(prefix); entry->Next()) {
    if (!messages.emplace_back().ParseFromString(entry->value().ToString())) {
      return DataLoss("catalog: the record ", entry->key().ToString(), " is damaged");
    }
  }
  RETURN_IF_ERROR(Convert(entry->status()));
  return messages;
}

}  // namespace

Catalog::Catalog(std::unique_ptr<rocksdb::DB> db) : db_(std::move(db)) {}
Catalog::~Catalog() = default;

absl::StatusOr<std::unique_ptr<Catalog>> Catalog::Open(const std::filesystem::path& directory) {
  absl::StatusOr<std::unique_ptr<Catalog>> catalog = OpenIntact(directory);
  if (!absl::IsDataLoss(catalog.status())) return catalog;
  const std::string aside = absl::StrCat(directory.string(), ".damaged-", RandomHex());
  RETURN_IF_ERROR(Rename(directory, aside));
  Log({Severity::kWarning, absl::StrCat(catalog.status().message(), "; it is now ", aside,
                                        ", and a new one is built from the snapshots")});
  return OpenIntact(directory);
}

absl::StatusOr<std::unique_ptr<Catalog>> Catalog::OpenIntact(
    const std::filesystem::path& directory) {
  rocksdb::Options options;
  options.create_if_missing = true;
  options.write_buffer_size = 64 * kKiB;  // The least. It takes some 500 steps to fill.
  options.keep_log_file_num = 2;
  options.max_file_opening_threads = 1;
  options.allow_fallocate = false;
  rocksdb::DB* opened = nullptr;
  RETURN_IF_ERROR(Convert(rocksdb::DB::Open(options, directory, &opened)));
  std::unique_ptr<rocksdb::DB> db(opened);
  std::string format = kFormat;
  const rocksdb::Status found = db->Get({}, kFormatKey, &format);
  RETURN_IF_ERROR(Convert(found.IsNotFound() ? db->Put({}, kFormatKey, kFormat) : found));
  if (found.ok() && format != kFormat) {
    return FailedPrecondition("the catalog in ", directory.string(), " has format ", format,
                              ", which a newer paramd wrote");
  }
  std::unique_ptr<Catalog> catalog(new Catalog(std::move(db)));
  RETURN_IF_ERROR(catalog->Recall().status());
  return catalog;
}

absl::StatusOr<Recollection> Catalog::Recall() const {
  Recollection recollection;
  std::string epoch;
  const rocksdb::Status found = db_->Get({}, kEpochKey, &epoch);
  if (!found.IsNotFound()) {
    RETURN_IF_ERROR(Convert(found));
    if (!absl::SimpleAtoi(epoch, &recollection.epoch)) return DataLoss("catalog: bad epoch");
  }
  ASSIGN_OR_RETURN(const auto sizes, ReadAll<v1::ClusterSize>(*db_, kSizeKey));
  if (!sizes.empty()) recollection.size = sizes.front();
  ASSIGN_OR_RETURN(recollection.jobs, ReadAll<v1::CatalogEntry>(*db_, kJobPrefix));
  for (v1::CatalogEntry& entry : recollection.jobs) {
    ASSIGN_OR_RETURN(const v1::History history, History(entry.job()));
    if (!history.steps().empty()) {
      entry.set_step(std::max(entry.step(), history.steps().rbegin()->step()));
    }
  }
  return recollection;
}

absl::StatusOr<v1::History> Catalog::History(const std::string& job) const {
  ASSIGN_OR_RETURN(const auto steps, ReadAll<v1::StepOutcome>(*db_, StepPrefix(job)));
  v1::History history;
  history.mutable_steps()->Add(steps.begin(), steps.end());
  return history;
}

absl::Status Catalog::PutEpoch(std::uint64_t number) {
  return Convert(db_->Put(Synced(), kEpochKey, absl::StrCat(number)));
}

absl::Status Catalog::PutSize(const v1::ClusterSize& size) {
  return Convert(db_->Put(Synced(), kSizeKey, size.SerializeAsString()));
}

absl::Status Catalog::PutJob(const v1::CatalogEntry& entry) {
  rocksdb::WriteBatch batch;
  RETURN_IF_ERROR(Convert(batch.Put(JobKey(entry.job()), entry.SerializeAsString())));
  RETURN_IF_ERROR(Convert(
      batch.DeleteRange(StepKey(entry.job(), entry.step() + 1), StepKey(entry.job(), kLastStep))));
  return Convert(db_->Write({}, &batch));
}

absl::Status Catalog::PutStep(const std::string& job, const v1::StepOutcome& outcome) {
  rocksdb::WriteBatch batch;
  RETURN_IF_ERROR(Convert(batch.Put(StepKey(job, outcome.step()), outcome.SerializeAsString())));
  if (outcome.step() > kHistorySteps) {
    RETURN_IF_ERROR(Convert(batch.Delete(StepKey(job, outcome.step() - kHistorySteps))));
  }
  return Convert(db_->Write({}, &batch));
}

absl::Status Catalog::DeleteJob(const std::string& job) {
  rocksdb::WriteBatch batch;
  RETURN_IF_ERROR(Convert(batch.Delete(JobKey(job))));
  RETURN_IF_ERROR(Convert(batch.DeleteRange(StepKey(job, 0), StepKey(job, kLastStep))));
  return Convert(db_->Write({}, &batch));
}

}  // namespace paramd::server
