#include "tests/cc/power_loss/image_checker.h"

#include "core/text.h"
#include "tests/cc/scratch.h"

namespace paramd::test {
namespace {

using server::Coordinator;

absl::Status CheckIsBetween(const Listing& found, const Listing& before, const Listing& after) {
  if (found.head != before.head && found.head != after.head) {
    return DataLoss("the head is ", Quoted(found.head), ", not ", Quoted(before.head), " or ",
                    Quoted(after.head));
  }
  for (const auto& [name, step] : before.steps) {
    if (after.steps.contains(name) && !found.steps.contains(name)) {
      return DataLoss(Quoted(name), " is lost");
    }
  }
  for (const auto& [name, step] : found.steps) {
    const Listing& source = after.steps.contains(name) ? after : before;
    if (!source.steps.contains(name)) return DataLoss(Quoted(name), " is back");
    if (source.steps.at(name) != step) return DataLoss(Quoted(name), " has step ", step);
  }
  return absl::OkStatus();
}

}  // namespace

Listing ListingOf(WiredCluster& cluster) {
  const auto list = cluster.coordinator().ListSnapshots(kJob).value_or(v1::SnapshotList());
  Listing listing{.head = list.head()};
  for (const v1::SnapshotInfo& info : list.snapshots()) listing.steps[info.name()] = info.step();
  return listing;
}

v1::SnapshotRequest RequestFor(const std::string& snapshot) {
  v1::SnapshotRequest request;
  request.set_job(kJob);
  request.set_name(snapshot);
  return request;
}

ImageChecker::ImageChecker(std::uint64_t steps) {
  const ScratchDirectory directory;
  WiredCluster cluster(snapshot::Store::Open(directory.path()).value(), /*shards=*/2);
  WiredTrainer trainer(cluster);
  PARAMD_CHECK(trainer.Attach(kJob, SmallSpec()).ok());
  truth_.push_back(trainer.Read().value());
  while (truth_.size() <= steps) {
    PARAMD_CHECK(trainer.Step().ok());
    truth_.push_back(trainer.Read().value());
  }
}

absl::Status ImageChecker::Check(const Image& image, const Listing& before, const Listing& after) {
  const auto [result, is_new] = results_.try_emplace(image);
  if (is_new) result->second = RestoreAll(image);
  ASSIGN_OR_RETURN(const Listing found, result->second);
  return CheckIsBetween(found, before, after);
}

absl::StatusOr<Listing> ImageChecker::RestoreAll(const Image& image) const {
  const ScratchDirectory directory;
  WriteImage(image, directory.path());
  ASSIGN_OR_RETURN(snapshot::Store store, snapshot::Store::Open(directory.path()));
  WiredCluster cluster(std::move(store), /*shards=*/3);  // Not the count that wrote it.
  cluster.Settle();
  Listing listing = ListingOf(cluster);
  if (listing == Listing()) return listing;

  WiredTrainer reader(cluster);
  RETURN_IF_ERROR(reader.Attach(kJob, SmallSpec()));
  ASSIGN_OR_RETURN(const JobContents revived, reader.Read());
  if (revived != truth_.at(listing.steps.at(listing.head))) {
    return DataLoss("the job is not as it was at its head, ", Quoted(listing.head));
  }
  ASSIGN_OR_RETURN(const v1::SnapshotList list, cluster.coordinator().ListSnapshots(kJob));
  for (const v1::SnapshotInfo& info : list.snapshots()) {
    v1::SnapshotRequest request = RequestFor(info.name());
    request.set_weights_only(info.weights_only());
    RETURN_IF_ERROR(cluster.Call(&Coordinator::RestoreSnapshot, request).status());
    ASSIGN_OR_RETURN(const JobContents restored, reader.Read());
    const JobContents& truth = truth_.at(info.step());
    if (info.weights_only() ? restored.model != truth.model : restored != truth) {
      return DataLoss(Quoted(info.name()), " restores other values than were saved");
    }
  }
  return listing;
}

}  // namespace paramd::test
