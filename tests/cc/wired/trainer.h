#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tests/cc/wired/cluster.h"

namespace paramd::test {

// A few hundred elements with every kind of tensor: bf16 and fp32 ones under Adam, a tied name, a
// frozen one and an empty one.
v1::JobSpec SmallSpec();

// All that a job has committed, as bytes that compare exactly.
struct JobContents {
  std::map<std::string, std::string> model;     // Weights, masters and buffers.
  std::map<std::string, std::string> training;  // Moments, counts and trainer state.

  bool operator==(const JobContents&) const = default;
};

// One session with a WiredCluster. Its weights and gradients depend only on the spec and the step.
class WiredTrainer {
 public:
  // `listener` also hears whatever the coordinator sends.
  explicit WiredTrainer(WiredCluster& cluster, WiredCluster::Listener listener = {});
  WiredTrainer(const WiredTrainer&) = delete;
  WiredTrainer& operator=(const WiredTrainer&) = delete;
  ~WiredTrainer() { cluster_.Disconnect(peer_); }

  // These three settle the cluster. Attach creates the job if there is none.
  absl::Status Attach(const std::string& job, const v1::JobSpec& spec);
  absl::Status Step();  // Takes a step as the only rank.
  absl::StatusOr<JobContents> Read();

  // These two deliver nothing. Scatter returns the Finish that reports its gradients.
  void Send(const v1::TrainerMessage& message) { cluster_.Send(peer_, message); }
  absl::StatusOr<v1::TrainerMessage> Scatter(std::uint32_t slot);

  // A trainer that acknowledges no views holds up writes and restores.
  void set_acknowledges(bool acknowledges) { acknowledges_ = acknowledges; }
  const v1::JobView& view() const { return view_; }

 private:
  void Hear(const v1::CoordinatorMessage& message);
  absl::StatusOr<v1::CoordinatorMessage> Ask(v1::TrainerMessage request);
  absl::Status Upload();
  absl::Status Gather(const Piece& piece, v1::Part part, std::string& bytes);

  v1::FrameHeader HeaderFor(const Piece& piece) const;
  absl::StatusOr<std::shared_ptr<transport::JobBackend>> HolderOf(const Piece& piece);

  WiredCluster& cluster_;
  const WiredCluster::Listener listener_;
  const server::PeerId peer_;
  bool acknowledges_ = true;
  v1::JobView view_;
  v1::JobSpec spec_;
  int shard_count_ = 0;
  std::vector<Piece> pieces_;
  std::uint64_t last_id_ = 0;
  std::optional<v1::CoordinatorMessage> reply_;  // The reply to the latest Ask.
};

}  // namespace paramd::test
