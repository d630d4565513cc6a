#include "cli/display/scene.h"

#include <algorithm>
#include <array>

namespace paramd::cli {
namespace {

constexpr std::array kStepsByZoom = {1000, 300, 100, 30};

bool IsTraining(const WatchedJob& job) {
  return job.outage.empty() && job.status.trainers_size() > 0 &&
         job.status.trainable_elements() > 0;
}

std::string WhyGone(const WatchedJob& job, const std::vector<client::Sighting>& sightings) {
  for (const auto& [cluster, status] : sightings) {
    if (cluster.address != job.cluster.address) continue;
    if (!status.ok()) return "The cluster does not answer.";
    return status->restored() ? "The job has been deleted." : "The cluster is starting.";
  }
  return "The run has ended.";
}

}  // namespace

Scene::Scene(std::optional<client::FoundJob> wanted)
    : wanted_(std::move(wanted)), is_chosen_(wanted_.has_value()) {}

void Scene::Update(const std::vector<client::Sighting>& sightings) {
  std::optional<WatchedJob> before;
  if (!jobs_.empty()) before = std::move(jobs_[shown_]);
  const std::vector<WatchedJob> earlier = std::exchange(jobs_, {});
  silence_.clear();
  for (const auto& [cluster, status] : sightings) {
    if (!status.ok()) {
      silence_ = std::string(status.status().message());
      continue;
    }
    for (const v1::JobStatus& job : status->jobs()) {
      jobs_.push_back({cluster, job, {status->shards().begin(), status->shards().end()}});
    }
  }

  const auto find = [](const std::vector<WatchedJob>& jobs, const std::string& address,
                       const std::string& name) {
    return std::ranges::find_if(jobs, [&](const WatchedJob& job) {
      return job.cluster.address == address && job.status.name() == name;
    });
  };
  auto next = jobs_.cbegin();
  if (before) {
    const std::string& name = before->status.name();
    next = find(jobs_, before->cluster.address, name);
    if (next == jobs_.cend()) {
      // A namesake that was there all along is another job.
      next = std::ranges::find_if(jobs_, [&](const WatchedJob& job) {
        return job.status.name() == name &&
               find(earlier, job.cluster.address, name) == earlier.end();
      });
    }
    if (next == jobs_.cend()) {
      before->outage = WhyGone(*before, sightings);
      next = jobs_.insert(jobs_.end(), *std::move(before));
    } else {
      jobs_[next - jobs_.cbegin()].history = std::move(before->history);
    }
  } else if (const std::optional<client::FoundJob> wanted = std::exchange(wanted_, std::nullopt)) {
    next = find(jobs_, wanted->cluster.address, wanted->name);
  }
  shown_ = next == jobs_.cend() ? 0 : next - jobs_.cbegin();

  if (is_chosen_ || jobs_.empty() || IsTraining(jobs_[shown_])) return;
  const auto training = std::ranges::find_if(jobs_, IsTraining);
  if (training != jobs_.end()) shown_ = training - jobs_.begin();
}

void Scene::SetHistory(const client::FoundJob& job, v1::History history) {
  if (jobs_.empty()) return;
  WatchedJob& shown = jobs_[shown_];
  if (shown.cluster.address == job.cluster.address && shown.status.name() == job.name) {
    shown.history = std::move(history);
  }
}

void Scene::Switch(int places) {
  const int count = static_cast<int>(jobs_.size());
  if (count < 2) return;
  shown_ = (static_cast<int>(shown_) + places % count + count) % count;
  is_chosen_ = true;
}

void Scene::Zoom(int levels) {
  zoom_ = std::clamp(zoom_ + levels, 0, static_cast<int>(kStepsByZoom.size()) - 1);
}

int Scene::steps_shown() const { return kStepsByZoom.at(zoom_); }

}  // namespace paramd::cli
