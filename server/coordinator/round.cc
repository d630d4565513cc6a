#include "server/coordinator/round.h"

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

Round::Round(Cluster& cluster, std::string job, std::vector<v1::Command> commands)
    : cluster_(cluster),
      job_(std::move(job)),
      id_(cluster.NewId()),
      activity_(ActivityOf(commands.front())),
      shares_(commands.size(), {.stride_began = cluster.uptime()}),
      unanswered_(commands.size()) {
  cluster_.rounds[id_] = this;
  for (std::uint32_t shard = 0; shard < commands.size(); ++shard) {
    commands[shard].set_id(id_);
    cluster_.effects().SendToShard(shard, commands[shard]);
  }
}

Round::~Round() { cluster_.rounds.erase(id_); }

void Round::OnAnswer(std::uint32_t shard, const v1::ShardMessage::Answer& answer) {
  if (shard >= shares_.size() || shares_[shard].answer) return;
  Share& share = shares_[shard];
  share.answer = answer;
  share.progress.set_done_bytes(share.progress.total_bytes());
  --unanswered_;
  status_.Update(FromProto(answer.error()));
}

void Round::OnProgress(std::uint32_t shard, const v1::ShardMessage::Progress& progress) {
  if (shard >= shares_.size()) return;
  Share& share = shares_[shard];
  if (progress.done_bytes() / kStrideBytes > share.progress.done_bytes() / kStrideBytes) {
    share.stride_began = cluster_.uptime();
  }
  share.progress = progress;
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
  for (std::size_t shard = 0; shard < shares_.size(); ++shard) {
    const Share& share = shares_[shard];
    if (share.answer || cluster_.uptime() - share.stride_began <= timeout) continue;
    return DeadlineExceeded("the disk of shard ", shard, " is too slow: it moved ",
                            FormatBytes(share.progress.done_bytes() % kStrideBytes), " in ",
                            timeout.count(), " s; see --disk-timeout");
  }
  return absl::OkStatus();
}

std::vector<std::uint32_t> Round::Unanswered() const {
  std::vector<std::uint32_t> shards;
  for (std::uint32_t shard = 0; shard < shares_.size(); ++shard) {
    if (!shares_[shard].answer) shards.push_back(shard);
  }
  return shards;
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
