// Changes to a job's model buffers, which replace those of the same name or join them.
#pragma once

#include "absl/status/status.h"
#include "core/spec.h"

namespace paramd::server {

absl::Status ValidateBufferChanges(const ModelBuffers& present, const ModelBuffers& changed);
void ApplyBufferChanges(ModelBuffers& present, const ModelBuffers& changed);

}  // namespace paramd::server
