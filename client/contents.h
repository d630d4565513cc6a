// Checks on the memory that a caller hands over, made before anything is sent.
#pragma once

#include <string>

#include "client/job.h"
#include "paramd/v1/session.pb.h"

namespace paramd::client {

// The tensor has that part, and the memory has its size in `data.dtype`, on the host or on
// `device`.
absl::Status ValidateData(const v1::JobSpec& spec, const TensorData& data, DeviceId device = {});

absl::Status ValidateContents(const v1::JobSpec& spec, const Contents& contents);

// Names a tensor that `contents` has no weight for.
absl::Status CheckComplete(const v1::JobSpec& spec, const Contents& contents);

// The request to write `contents`, which is equal for equal contents.
v1::TrainerMessage::BeginWrite Fingerprint(const Contents& contents);

}  // namespace paramd::client
