// What `paramctl top` knows, and which job it follows. It does no I/O.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "client/discovery.h"

namespace paramd::cli {

struct WatchedJob {
  client::Cluster cluster;
  v1::JobStatus status;
  std::vector<v1::ShardStatus> shards;
  v1::History history;
  // Why the figures are only the last ones seen. It is empty while they are current.
  std::string outage;
};

class Scene {
 public:
  // Follows the `wanted` job. Without one, it follows whichever job is training, until the user
  // chooses.
  explicit Scene(std::optional<client::FoundJob> wanted = std::nullopt);

  // Takes the clusters' latest answers. If the shown job has gone, it stays with an outage, unless
  // another cluster now has a job of its name, as when a run is started again.
  void Update(const std::vector<client::Sighting>& sightings);
  // Ignores the history if another job is shown by now.
  void SetHistory(const client::FoundJob& job, v1::History history);

  // Shows the job that is `places` further on in the list, which wraps around.
  void Switch(int places);
  // Shows fewer of the latest steps, or more if `levels` is negative.
  void Zoom(int levels);

  const std::vector<WatchedJob>& jobs() const { return jobs_; }
  // Null if there is no job.
  const WatchedJob* shown() const { return jobs_.empty() ? nullptr : &jobs_[shown_]; }
  // How many of the latest steps the curves show at most.
  int steps_shown() const;
  // Why a cluster does not answer. Empty if all do.
  const std::string& silence() const { return silence_; }

 private:
  std::optional<client::FoundJob> wanted_;  // It is dropped once it is shown.
  bool is_chosen_;
  std::vector<WatchedJob> jobs_;
  std::size_t shown_ = 0;
  int zoom_ = 0;
  std::string silence_;
};

}  // namespace paramd::cli
