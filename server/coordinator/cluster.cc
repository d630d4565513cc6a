#include "server/coordinator/cluster.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "core/status.h"

namespace paramd::server {

void Cluster::SetTime(Time now) {
  // Ticks come several times a second, so a longer gap is the coordinator's own.
  uptime_ += std::clamp<Seconds>(now - now_, Seconds(0), Seconds(0.5));
  now_ = now;
}

std::vector<std::uint32_t> Cluster::MissingShards(std::uint32_t count) const {
  std::vector<std::uint32_t> missing;
  for (std::uint32_t shard = 0; shard < count; ++shard) {
    if (!members.contains(shard)) missing.push_back(shard);
  }
  return missing;
}

void Cluster::Tell(const v1::Command& command) {
  for (std::uint32_t shard = 0; shard < size; ++shard) effects_.SendToShard(shard, command);
}

Task Cluster::AskEach(std::string job, std::vector<v1::Command> commands, Answers* answers) {
  Round round(*this, std::move(job), std::move(commands));
  co_await Until([&] { return round.done(); });
  if (answers != nullptr) *answers = round.TakeAnswers();
  co_return round.status();
}

Task Cluster::Ask(const std::string& job, const v1::Command& command, Answers* answers) {
  return AskEach(job, std::vector(size, command), answers);
}

Task Cluster::OnDisk(std::function<absl::Status(const snapshot::Store&)> work) {
  absl::Status status;
  co_return co_await OnDisk<absl::Status>(std::move(work), status);
}

std::uint64_t Cluster::UseDisk(std::function<void(const snapshot::Store&)> work) {
  if (disk_done_ == disk_asked_) disk_work_began_ = uptime_;
  effects_.UseDisk(++disk_asked_, std::move(work));
  return disk_asked_;
}

void Cluster::OnDiskDone(std::uint64_t id) {
  disk_done_ = id;
  disk_work_began_ = uptime_;
}

absl::Status Cluster::CheckDiskAnswers() const {
  if (disk_done_ == disk_asked_ || uptime_ - disk_work_began_ <= settings_.disk_timeout) {
    return absl::OkStatus();
  }
  return DeadlineExceeded("the coordinator's disk has not answered for ",
                          settings_.disk_timeout.count(), " s; see --disk-timeout");
}

}  // namespace paramd::server
