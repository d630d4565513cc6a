// Starts a cluster on what a power cut left, and judges what it finds.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "tests/cc/power_loss/disk_history.h"
#include "tests/cc/wired/trainer.h"

namespace paramd::test {

inline constexpr const char* kJob = "job";

// What a coordinator says of the job's snapshots. Empty if there is no job.
struct Listing {
  std::string head;
  std::map<std::string, std::uint64_t> steps;  // By name.

  bool operator==(const Listing&) const = default;
};

Listing ListingOf(WiredCluster& cluster);
v1::SnapshotRequest RequestFor(const std::string& snapshot);

class ImageChecker {
 public:
  // Trains a job for `steps`, to learn from its memory what a snapshot of each step must hold.
  explicit ImageChecker(std::uint64_t steps);

  // OK if a cluster that starts on `image` returns to its head, every snapshot that it lists
  // restores bit for bit, and its listing is on the way from `before` to `after`.
  absl::Status Check(const Image& image, const Listing& before, const Listing& after);

  std::size_t distinct_images() const { return results_.size(); }

 private:
  absl::StatusOr<Listing> RestoreAll(const Image& image) const;

  std::vector<JobContents> truth_;  // By step.
  std::map<Image, absl::StatusOr<Listing>> results_;
};

}  // namespace paramd::test
