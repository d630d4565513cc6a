// Checks on the memory that a caller hands over, made before anything is sent.
#pragma once

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "client/job.h"
#include "paramd/v1/session.pb.h"

namespace paramd::client {

// The tensor has that part, and the memory has its size in `data.dtype`, on the host or on
// `device`.
absl::Status ValidateData(const v1::JobSpec& spec, const TensorData& data, DeviceId device = {});

absl::Status ValidateContents(const v1::JobSpec& spec, const Contents& contents);

// The parts of a job's tensors that have been given so far.
class Inventory {
 public:
  explicit Inventory(const v1::JobSpec& spec) : spec_(spec) {}

  // Validates them, and refuses a part that comes twice.
  absl::Status Add(const std::vector<TensorData>& tensors);

  // Names a tensor that has no weight.
  absl::Status CheckComplete() const;

 private:
  const v1::JobSpec& spec_;
  std::set<std::pair<TensorId, v1::Part>> given_;
};

std::uint64_t DataBytes(const std::vector<v1::ModelBuffer>& buffers);

// The request to write `contents`, which is equal for equal contents.
v1::TrainerMessage::BeginWrite Fingerprint(const Contents& contents);

}  // namespace paramd::client
