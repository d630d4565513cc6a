// Validating and querying a job's spec.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "paramd/v1/job.pb.h"

namespace paramd {

// An index into JobSpec.tensors.
using TensorId = std::uint32_t;

using ModelBuffers = google::protobuf::RepeatedPtrField<v1::ModelBuffer>;

// Accepts any non-empty UTF-8 within the length limit. `kind`, such as "job", is for the message.
absl::Status ValidateName(const std::string& kind, const std::string& name);

// The number of elements, or an error for a negative or absurd shape.
absl::StatusOr<std::uint64_t> CountElements(absl::Span<const std::int64_t> shape);

absl::Status ValidateRank(std::uint32_t rank, std::uint32_t world_size);
absl::Status ValidateSpec(const v1::JobSpec& spec);
absl::Status ValidateGroups(const v1::JobSpec& spec,
                            const google::protobuf::RepeatedPtrField<v1::Group>& groups);
absl::Status ValidateBuffers(const ModelBuffers& buffers);

// The remaining functions require valid specs.

enum class Match : std::uint8_t {
  kWeights,  // Compares names, shapes and dtypes, which is all that a reader depends on.
  kShapes,   // Like kWeights, for a reader that converts between floating-point dtypes.
  kAll,      // Also compares what is trained, and how.
};

// Fails with the first difference between `job` and `other`, unless `job` only has more: extra
// tensors, or what it has gained by growing. The message calls `other` by `other_name`.
absl::Status CompareSpecs(const v1::JobSpec& job, const v1::JobSpec& other,
                          const std::string& other_name, Match match);

// Returns `job` with the tensors, groups and trainable tensors that only `wanted` has. Their common
// tensors must be in the same order.
v1::JobSpec Grown(v1::JobSpec job, const v1::JobSpec& wanted);

inline const v1::TensorSpec& TensorOf(const v1::JobSpec& spec, TensorId id) {
  return spec.tensors(static_cast<int>(id));
}

std::uint64_t ElementCount(const v1::TensorSpec& tensor);
int MomentCount(const v1::JobSpec& spec, const v1::TensorSpec& tensor);

// The size of a tensor's state, given a list such as JobState.state_bytes.
inline std::uint64_t StateBytesOf(absl::Span<const std::uint64_t> sizes, TensorId id) {
  return id < sizes.size() ? sizes[id] : 0;
}

inline bool IsState(v1::Part part) { return part == v1::STATE || part == v1::NEW_STATE; }
inline bool IsDraft(v1::Part part) {
  return part == v1::PATCH || part == v1::NEW_MASTER || part == v1::NEW_STATE;
}

// Checks that the tensor may have such a draft.
absl::Status ValidateDraft(const v1::JobSpec& spec, const v1::Draft& draft);

// The dtype in which shards keep `part` of the tensor, or an error if they do not keep it.
absl::StatusOr<v1::DType> PartDType(const v1::JobSpec& spec, TensorId id, v1::Part part);

// Whether values of `dtype` can be written to the tensor.
absl::Status CheckConvertible(const v1::TensorSpec& tensor, v1::DType dtype);

}  // namespace paramd
