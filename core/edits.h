// What ranks do to a gradient on the shards; see GradientEdit in job.proto.
#pragma once

#include "absl/status/status.h"
#include "core/spec.h"
#include "kernels/optimizer.h"

namespace paramd {

using GradientEdits = google::protobuf::RepeatedPtrField<v1::GradientEdit>;

// The edits must be of trainable tensors, in ascending order.
absl::Status ValidateEdits(const v1::JobSpec& spec, const GradientEdits& edits);

// Returns the edit that leaves a gradient as it is, unless valid `edits` have one for the tensor.
v1::GradientEdit EditOf(const GradientEdits& edits, TensorId tensor);

inline kernels::Clamp ClampOf(const v1::GradientEdit& edit) { return {edit.low(), edit.high()}; }

}  // namespace paramd
