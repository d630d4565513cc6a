// The JSON wrapper that gives manifests and heads a format number and a checksum.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace paramd::snapshot {

// The format that this version writes. It reads every earlier format too.
inline constexpr int kFormat = 2;

// `content` is JSON text.
std::string WrapInEnvelope(const std::string& content);

// Returns the content, byte for byte. A newer format fails with FAILED_PRECONDITION, whatever else
// the text holds, and any other alteration with DATA_LOSS. Error messages are worded to follow the
// file's name.
absl::StatusOr<std::string> UnwrapEnvelope(const std::string& text);

}  // namespace paramd::snapshot
