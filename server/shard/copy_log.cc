#include "server/shard/copy_log.h"

#include <iterator>

#include "core/status.h"

namespace paramd::server {
namespace {

absl::Status ReadMessage(const Logbook& book, google::protobuf::Message& message) {
  ASSIGN_OR_RETURN(const std::string bytes, book.Read());
  return message.ParseFromString(bytes) ? absl::OkStatus() : DataLoss("a logbook is damaged");
}

}  // namespace

CopyLog CopyLog::Begin(Keeper* keeper, std::uint64_t id, const v1::CopyLabel& label) {
  CopyLog log(keeper, id);
  log.failure_ = log.CreateBooks(label);
  if (!log.failure_.ok()) log.books_.clear();
  return log;
}

absl::Status CopyLog::CreateBooks(const v1::CopyLabel& label) {
  while (books_.size() < kBooks) {
    ASSIGN_OR_RETURN(Logbook book, Logbook::Create());
    books_.push_back(std::move(book));
  }
  return books_[kLabel].Replace(label.SerializeAsString());
}

absl::StatusOr<CopyLog> CopyLog::Adopt(Keeper* keeper, std::uint64_t id, std::vector<UniqueFd> fds,
                                       Inherited& inherited) {
  if (fds.size() < kBooks) return DataLoss("its logbooks are missing");
  CopyLog log(keeper, id);
  for (UniqueFd& fd : std::span(fds).first(kBooks)) {
    ASSIGN_OR_RETURN(Logbook book, Logbook::Adopt(std::move(fd)));
    log.books_.push_back(std::move(book));
  }
  RETURN_IF_ERROR(ReadMessage(log.books_[kLabel], inherited.label));
  if (inherited.label.layout() != kLayout) return DataLoss("another release laid it out");
  RETURN_IF_ERROR(ReadMessage(log.books_[kProgress], inherited.progress));
  if (inherited.progress.holding().stamp().job_id() != id) return DataLoss("it is mislabelled");
  std::move(fds.begin() + kBooks, fds.end(), std::back_inserter(inherited.arenas));
  return log;
}

void CopyLog::HandToKeeper(const absl::StatusOr<std::vector<int>>& arenas) {
  arenas_last_ = arenas.status();
  if (keeper_ == nullptr || !failure_.ok() || !arenas.ok()) return;
  std::vector<int> fds;
  fds.reserve(books_.size() + arenas->size());
  for (const Logbook& book : books_) fds.push_back(book.fd());
  fds.insert(fds.end(), arenas->begin(), arenas->end());
  keeper_->Hold(id_, std::move(fds));
}

void CopyLog::Note(const v1::CopyProgress& progress) {
  if (failure_.ok()) GiveUpUnlessOk(books_[kProgress].Replace(progress.SerializeAsString()));
}

void CopyLog::Record(const v1::Command::Record& record) {
  if (!failure_.ok()) return;
  Logbook& book = books_[kRecord];
  GiveUpUnlessOk(record.append() ? book.Append(record.entry()) : book.Replace(record.entry()));
}

absl::Status CopyLog::Recall(v1::ShardMessage::Answer& answer) const {
  RETURN_IF_ERROR(failure_);
  v1::CopyLabel label;
  RETURN_IF_ERROR(ReadMessage(books_[kLabel], label));
  answer.mutable_allocated()->Swap(label.mutable_allocate());
  ASSIGN_OR_RETURN(*answer.mutable_record(), books_[kRecord].Read());
  return absl::OkStatus();
}

absl::Status CopyLog::CheckLasting() const {
  RETURN_IF_ERROR(failure_);
  RETURN_IF_ERROR(arenas_last_);
  return keeper_ == nullptr ? FailedPrecondition("it has no keeper") : keeper_->status();
}

void CopyLog::GiveUpUnlessOk(const absl::Status& status) {
  if (status.ok()) return;
  failure_ = status;
  if (keeper_ != nullptr) keeper_->Release(id_);
  books_.clear();
}

}  // namespace paramd::server
