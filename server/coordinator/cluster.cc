#include "server/coordinator/cluster.h"

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "core/status.h"

namespace paramd::server {

std::string Cluster::MissingShards() const {
  std::vector<std::uint32_t> missing;
  for (std::uint32_t shard = 0; shard < size(); ++shard) {
    if (!members[shard]) missing.push_back(shard);
  }
  if (missing.empty()) return "";
  return absl::StrCat(missing.size() == 1 ? "shard " : "shards ", absl::StrJoin(missing, ", "));
}

void Cluster::Tell(const v1::Command& command) {
  for (std::uint32_t shard = 0; shard < size(); ++shard) effects_.SendToShard(shard, command);
}

Task Cluster::AskEach(std::vector<v1::Command> commands, Answers* answers) {
  const std::uint64_t id = ++last_id_;
  auto& round = rounds_[id];
  const absl::Cleanup forget = [this, id] { rounds_.erase(id); };
  for (std::uint32_t shard = 0; shard < size(); ++shard) {
    commands[shard].set_id(id);
    effects_.SendToShard(shard, commands[shard]);
  }
  co_await Until([&] { return round.size() == size(); });
  absl::Status status;
  for (auto& [shard, answer] : round) {
    status.Update(FromProto(answer.error()));
    if (answers != nullptr) answers->push_back(std::move(answer));
  }
  co_return status;
}

Task Cluster::Ask(const v1::Command& command, Answers* answers) {
  return AskEach(std::vector(size(), command), answers);
}

Task Cluster::OnDisk(std::function<absl::Status(const snapshot::Store&)> work) {
  absl::Status status;
  co_return co_await OnDisk<absl::Status>(std::move(work), status);
}

void Cluster::OnAnswer(std::uint32_t shard, const v1::ShardMessage::Answer& answer) {
  if (const auto round = rounds_.find(answer.command_id()); round != rounds_.end()) {
    round->second[shard] = answer;
  }
}

}  // namespace paramd::server
