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
#include "rocksdb/env.h"
#include "rocksdb/listener.h"
#include "rocksdb/write_batch.h"

namespace paramd::server {
namespace {

constexpr const char* kFormatKey = "format";
constexpr const char* kFormat = "1";
constexpr const char* kEpochKey = "epoch";
constexpr const char* kSizeKey = "size";
constexpr const char* kSnapshotDirKey = "directory";
constexpr const char* kJobPrefix = "job/";
constexpr std::uint64_t kLastStep = std::numeric_limits<std::uint64_t>::max();
constexpr std::chrono::seconds kPauseAfterFailure(1);
constexpr std::uint64_t kLeastFreeBytes = 256 * kKiB;
constexpr const char* kKeptInMemory = "; it is kept in memory until it can be written";

std::string JobKey(const std::string& job) { return kJobPrefix + job; }

// The name is in hexadecimal, so that no job's prefix is the start of another's.
std::string StepPrefix(const std::string& job) {
  return absl::StrCat("step/", absl::BytesToHexString(job), "/");
}

std::string StepKey(const std::string& job, std::uint64_t step) {
  return absl::StrFormat("%s%016x", StepPrefix(job), step);
}

// Adding to a batch fails only past 4 GiB, so no such call is checked.
void EraseJob(rocksdb::WriteBatch& batch, const std::string& job) {
  batch.Delete(JobKey(job));
  batch.DeleteRange(StepKey(job, 0), StepKey(job, kLastStep));
}

absl::Status Convert(const rocksdb::Status& status) {
  if (status.ok()) return absl::OkStatus();
  // A full or forbidden disk does not count as damage, since a new catalog would fail too.
  const bool is_damage = !status.IsIOError() || status.IsPathNotFound();
  return {is_damage ? absl::StatusCode::kDataLoss : absl::StatusCode::kUnavailable,
          "catalog: " + status.ToString()};
}

// RocksDB's own LOG file grows without a bound, and a failed write to it aborts the process. Every
// error that matters comes back as a status.
class NoInfoLog final : public rocksdb::Logger {
 public:
  using rocksdb::Logger::Logv;
  void Logv(const char* /*format*/, va_list /*arguments*/) override {}
};

// The catalog recovers by reopening the database, and RocksDB's own recovery would race with that.
class NoAutomaticRecovery final : public rocksdb::EventListener {
 public:
  void OnErrorRecoveryBegin(rocksdb::BackgroundErrorReason /*reason*/, rocksdb::Status /*error*/,
                            bool* recover) override {
    *recover = false;
  }
};

absl::StatusOr<std::unique_ptr<rocksdb::DB>> OpenDatabase(const std::filesystem::path& directory,
                                                          bool read_only) {
  rocksdb::Options options;
  options.create_if_missing = !read_only;
  options.write_buffer_size = 64 * kKiB;  // This is the minimum. About 500 steps fill it.
  options.max_manifest_file_size = kMiB;
  options.max_file_opening_threads = 1;
  options.allow_fallocate = false;
  options.info_log = std::make_shared<NoInfoLog>();
  options.listeners.push_back(std::make_shared<NoAutomaticRecovery>());
  RETURN_IF_ERROR(Convert(options.env->SetAllowNonOwnerAccess(false)));
  if (!read_only) {
    RETURN_IF_ERROR(CreateDirectories(directory, Visibility::kPrivate));
    MakePrivate(directory);
  }
  rocksdb::DB* opened = nullptr;
  RETURN_IF_ERROR(Convert(read_only ? rocksdb::DB::OpenForReadOnly(options, directory, &opened)
                                    : rocksdb::DB::Open(options, directory, &opened)));
  return std::unique_ptr<rocksdb::DB>(opened);
}

absl::StatusOr<std::string> ReadOr(rocksdb::DB& db, const char* key, const char* otherwise) {
  std::string value;
  const rocksdb::Status found = db.Get({}, key, &value);
  if (found.IsNotFound()) return otherwise;
  RETURN_IF_ERROR(Convert(found));
  return value;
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

Catalog::Catalog(std::filesystem::path directory) : directory_(std::move(directory)) {}

Catalog::~Catalog() {
  const MutexLock lock(mutex_);
  if (!failure_.ok()) CatchUp().IgnoreError();
}

absl::StatusOr<std::unique_ptr<Catalog>> Catalog::Open(const std::filesystem::path& directory) {
  std::unique_ptr<Catalog> catalog(new Catalog(directory));
  const MutexLock lock(catalog->mutex_);
  absl::Status loaded = catalog->Load();
  if (absl::IsDataLoss(loaded)) loaded = catalog->MoveAside(loaded);
  RETURN_IF_ERROR(loaded);
  catalog->failure_ = catalog->CatchUp();
  if (!catalog->failure_.ok()) {
    Log({Severity::kError, absl::StrCat(catalog->failure_.message(), kKeptInMemory)});
  }
  return catalog;
}

// Opens the database read-only, so that it works on a full disk.
absl::Status Catalog::Load() {
  ASSIGN_OR_RETURN(const bool exists, Exists(directory_ / "CURRENT"));
  if (!exists) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto db, OpenDatabase(directory_, /*read_only=*/true));
  ASSIGN_OR_RETURN(const std::string format, ReadOr(*db, kFormatKey, kFormat));
  if (format != kFormat) {
    return FailedPrecondition("the catalog in ", directory_.string(), " has format ", format,
                              ", which a newer paramd wrote");
  }
  ASSIGN_OR_RETURN(records_, ReadRecords(*db));
  return absl::OkStatus();
}

absl::StatusOr<Catalog::Records> Catalog::ReadRecords(rocksdb::DB& db) {
  Records records;
  ASSIGN_OR_RETURN(records.snapshot_dir_id, ReadOr(db, kSnapshotDirKey, ""));
  ASSIGN_OR_RETURN(const std::string epoch, ReadOr(db, kEpochKey, "0"));
  if (!absl::SimpleAtoi(epoch, &records.epoch)) return DataLoss("catalog: bad epoch");
  ASSIGN_OR_RETURN(const auto sizes, ReadAll<v1::ClusterSize>(db, kSizeKey));
  if (!sizes.empty()) records.size = sizes.front();
  ASSIGN_OR_RETURN(auto jobs, ReadAll<v1::CatalogEntry>(db, kJobPrefix));
  const std::unique_ptr<rocksdb::Iterator> last(db.NewIterator({}));
  for (v1::CatalogEntry& entry : jobs) {
    last->SeekForPrev(StepKey(entry.job(), kLastStep));
    RETURN_IF_ERROR(Convert(last->status()));
    v1::StepOutcome outcome;
    if (last->Valid() && last->key().starts_with(StepPrefix(entry.job())) &&
        outcome.ParseFromString(last->value().ToString())) {
      entry.set_step(std::max(entry.step(), outcome.step()));
    }
    records.jobs[entry.job()] = entry;
  }
  return records;
}

absl::Status Catalog::MoveAside(const absl::Status& damage) const {
  const std::string aside = absl::StrCat(directory_.string(), ".damaged-", RandomHex());
  RETURN_IF_ERROR(Rename(directory_, aside));
  Log({Severity::kWarning, absl::StrCat(damage.message(), "; it is now ", aside,
                                        ", and a new one is built from the snapshots")});
  return absl::OkStatus();
}

absl::Status Catalog::CatchUp() {
  next_try_ = std::chrono::steady_clock::now() + kPauseAfterFailure;
  // A failed open can leave files behind, so the free space is checked first.
  std::error_code error;
  const std::uintmax_t free = std::filesystem::space(ParentOf(directory_), error).available;
  if (error) return ErrnoError("catalog: cannot reach " + Quoted(directory_), error.value());
  if (free < kLeastFreeBytes) {
    return ResourceExhausted("catalog: the disk of ", Quoted(directory_), " is full");
  }
  absl::StatusOr<std::unique_ptr<rocksdb::DB>> db = OpenDatabase(directory_, /*read_only=*/false);
  if (absl::IsDataLoss(db.status())) {
    RETURN_IF_ERROR(MoveAside(db.status()));
    db = OpenDatabase(directory_, /*read_only=*/false);
  }
  RETURN_IF_ERROR(db.status());
  rocksdb::WriteBatch batch;
  batch.Put(kFormatKey, kFormat);
  batch.Put(kSnapshotDirKey, records_.snapshot_dir_id);
  batch.Put(kEpochKey, absl::StrCat(records_.epoch));
  batch.Put(kSizeKey, records_.size.SerializeAsString());
  for (const std::string& job : missed_jobs_) EraseJob(batch, job);
  for (const auto& [job, entry] : records_.jobs) batch.Put(JobKey(job), entry.SerializeAsString());
  rocksdb::WriteOptions options;
  options.sync = true;
  RETURN_IF_ERROR(Convert((*db)->Write(options, &batch)));
  db_ = *std::move(db);
  missed_jobs_.clear();
  return absl::OkStatus();
}

absl::Status Catalog::Write(rocksdb::WriteBatch& batch, const std::string& job, bool may_drop) {
  if (db_) {
    rocksdb::WriteOptions options;
    options.sync = job.empty();
    options.no_slowdown = may_drop;
    const rocksdb::Status written = db_->Write(options, &batch);
    if (may_drop && written.IsIncomplete()) return absl::OkStatus();
    failure_ = Convert(written);
    if (failure_.ok()) return failure_;
    db_.reset();  // RocksDB takes no more writes after a failed one.
    if (!job.empty()) missed_jobs_.insert(job);
    return {failure_.code(), absl::StrCat(failure_.message(), kKeptInMemory)};
  }
  if (!job.empty()) missed_jobs_.insert(job);
  if (std::chrono::steady_clock::now() < next_try_) return absl::OkStatus();
  failure_ = CatchUp();
  if (failure_.ok()) Log({Severity::kInfo, "catalog: it is on the disk again"});
  return absl::OkStatus();
}

absl::StatusOr<CatalogContents> Catalog::Contents() const {
  const MutexLock lock(mutex_);
  CatalogContents contents{.epoch = records_.epoch, .size = records_.size};
  for (const auto& [job, entry] : records_.jobs) contents.jobs.push_back(entry);
  return contents;
}

std::string Catalog::snapshot_dir_id() const {
  const MutexLock lock(mutex_);
  return records_.snapshot_dir_id;
}

absl::StatusOr<v1::History> Catalog::History(const std::string& job) const {
  const MutexLock lock(mutex_);
  if (!db_) return FailedPrecondition("no history is being kept: ", failure_.message());
  ASSIGN_OR_RETURN(const auto steps, ReadAll<v1::StepOutcome>(*db_, StepPrefix(job)));
  v1::History history;
  history.mutable_steps()->Add(steps.begin(), steps.end());
  return history;
}

absl::Status Catalog::PutSnapshotDirId(const std::string& id) {
  const MutexLock lock(mutex_);
  records_.snapshot_dir_id = id;
  rocksdb::WriteBatch batch;
  batch.Put(kSnapshotDirKey, id);
  return Write(batch, "");
}

absl::Status Catalog::PutEpoch(std::uint64_t number) {
  const MutexLock lock(mutex_);
  records_.epoch = number;
  rocksdb::WriteBatch batch;
  batch.Put(kEpochKey, absl::StrCat(number));
  return Write(batch, "");
}

absl::Status Catalog::PutSize(const v1::ClusterSize& size) {
  const MutexLock lock(mutex_);
  records_.size = size;
  rocksdb::WriteBatch batch;
  batch.Put(kSizeKey, size.SerializeAsString());
  return Write(batch, "");
}

absl::Status Catalog::PutJob(const v1::CatalogEntry& entry) {
  const MutexLock lock(mutex_);
  v1::CatalogEntry& known = records_.jobs[entry.job()];
  rocksdb::WriteBatch batch;
  batch.Put(JobKey(entry.job()), entry.SerializeAsString());
  if (entry.step() < known.step()) {  // Each deleted range slows down later reads.
    batch.DeleteRange(StepKey(entry.job(), entry.step() + 1), StepKey(entry.job(), kLastStep));
  }
  known = entry;
  return Write(batch, entry.job());
}

absl::Status Catalog::PutStep(const std::string& job, const v1::StepOutcome& outcome) {
  const MutexLock lock(mutex_);
  if (const auto known = records_.jobs.find(job); known != records_.jobs.end()) {
    known->second.set_step(outcome.step());
  }
  rocksdb::WriteBatch batch;
  batch.Put(StepKey(job, outcome.step()), outcome.SerializeAsString());
  if (outcome.step() > kHistorySteps) batch.Delete(StepKey(job, outcome.step() - kHistorySteps));
  return Write(batch, job, /*may_drop=*/true);  // A step must not wait for a slow disk.
}

absl::Status Catalog::DeleteJob(const std::string& job) {
  const MutexLock lock(mutex_);
  records_.jobs.erase(job);
  rocksdb::WriteBatch batch;
  EraseJob(batch, job);
  return Write(batch, job);
}

}  // namespace paramd::server
