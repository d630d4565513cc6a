// The JSON wrapper that gives manifests and heads a format number and a checksum.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace paramd::snapshot {

// What this version writes. It reads every earlier format too.
inline constexpr int kFormat = 2;

// `content` is JSON text.
std::string Seal(const std::string& content);

// The content, byte for byte. A newer format is FAILED_PRECONDITION, whatever else the text holds;
// any other change to a sealed text is DATA_LOSS. Messages go on from the file's name.
absl::StatusOr<std::string> Unseal(const std::string& text);

}  // namespace paramd::snapshot
