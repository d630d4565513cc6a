// Checks on the memory that a caller hands over, made before anything is sent.
#pragma once

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "client/job.h"
#include "paramd/v1/session.pb.h"

namespace paramd::client {

// Checks that the tensor has the part, that the memory has the right size for `data.dtype`, and
// that it is on the host or on `device`.
absl::Status ValidateData(const v1::JobSpec& spec, const TensorData& data, DeviceId device = {});

absl::Status ValidateContents(const v1::JobSpec& spec, const Contents& contents);

// The parts of a job's tensors that have been given so far.
class Inventory {
 public:
  explicit Inventory(const v1::JobSpec& spec) : spec_(spec) {}

  // Validates the tensors, and refuses a part that was already given.
  absl::Status Add(const std::vector<TensorData>& tensors);

  // Fails, naming the tensor, if one has not been given a weight.
  absl::Status CheckComplete() const;

  const std::vector<v1::Draft>& states() const { return states_; }

 private:
  const v1::JobSpec& spec_;
  std::set<std::pair<TensorId, v1::Part>> given_;
  std::vector<v1::Draft> states_;
};

// Names the array, as a finish or the end of a write does.
v1::Draft DraftOf(const TensorData& data);

std::uint64_t DataBytes(const std::vector<v1::ModelBuffer>& buffers);

// Returns the request to write `contents`. Equal contents give equal fingerprints.
v1::TrainerMessage::BeginWrite Fingerprint(const Contents& contents);

}  // namespace paramd::client
