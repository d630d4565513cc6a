#include "server/coordinator/round.h"

#include <set>

#include "core/status.h"
#include "core/text.h"
#include "server/coordinator/cluster.h"

namespace paramd::server {
namespace {

const char* ActivityOf(const v1::Command& command) {
  if (command.has_save()) return "saving";
  if (command.has_verify()) return "verifying";
  return command.has_load() ? "loading" : nullptr;
}

}  // namespace

Round::Round(Cluster& cluster, std::string job, Orders orders)
    : cluster_(cluster),
      job_(std::move(job)),
      first_id_(cluster.NewIds(orders.size())),
      activity_(orders.empty() ? nullptr : ActivityOf(orders.front().command)),
      unanswered_(orders.size()) {
  for (auto& [member, command] : orders) {
    command.set_id(first_id_ + shares_.size());
    shares_.push_back({.member = member, .stride_began = cluster.uptime()});
  }
  if (!shares_.empty()) cluster_.rounds[last_id()] = this;
  cluster_.Tell(orders);
}

Round::~Round() {
  if (!shares_.empty()) cluster_.rounds.erase(last_id());
}

Round::Share* Round::OpenShare(std::uint32_t member, std::uint64_t command_id) {
  if (command_id < first_id_ || command_id > last_id()) return nullptr;
  Share& share = shares_[command_id - first_id_];
  return share.member == member && !share.answer ? &share : nullptr;
}

void Round::OnAnswer(std::uint32_t member, const v1::ShardMessage::Answer& answer) {
  Share* const share = OpenShare(member, answer.command_id());
  if (share == nullptr) return;
  share->answer = answer;
  share->progress.set_done_bytes(share->progress.total_bytes());
  --unanswered_;
  status_.Update(FromProto(answer.error()));
}

void Round::OnProgress(std::uint32_t member, const v1::ShardMessage::Progress& progress) {
  Share* const share = OpenShare(member, progress.command_id());
  if (share == nullptr) return;
  if (progress.done_bytes() / kStrideBytes > share->progress.done_bytes() / kStrideBytes) {
    share->stride_began = cluster_.uptime();
  }
  share->progress = progress;
}

Answers Round::TakeAnswers() {
  Answers answers;
  for (Share& share : shares_) {
    if (share.answer) answers.push_back(*std::move(share.answer));
  }
  return answers;
}

absl::Status Round::CheckPace() const {
  const Seconds timeout = cluster_.settings().disk_timeout;
  for (const Share& share : shares_) {
    if (share.answer || cluster_.uptime() - share.stride_began <= timeout) continue;
    return DeadlineExceeded("the disk of shard ", share.member, " is too slow: it moved ",
                            FormatBytes(share.progress.done_bytes() % kStrideBytes), " in ",
                            timeout.count(), " s; see --disk-timeout");
  }
  return absl::OkStatus();
}

std::vector<std::uint32_t> Round::Unanswered() const {
  std::set<std::uint32_t> members;
  for (const Share& share : shares_) {
    if (!share.answer) members.insert(share.member);
  }
  return {members.begin(), members.end()};
}

std::optional<v1::Progress> Round::Progress() const {
  if (activity_ == nullptr) return std::nullopt;
  v1::Progress sum;
  sum.set_activity(activity_);
  for (const Share& share : shares_) {
    sum.set_done_bytes(sum.done_bytes() + share.progress.done_bytes());
    sum.set_total_bytes(sum.total_bytes() + share.progress.total_bytes());
  }
  return sum;
}

}  // namespace paramd::server
