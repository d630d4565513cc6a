// The text of manifests and heads. Decoding errors go on from the file's name: "is damaged: ...".
#pragma once

#include <cstddef>
#include <string>

#include "absl/status/statusor.h"
#include "core/limits.h"
#include "paramd/v1/snapshot.pb.h"

namespace paramd::snapshot {

inline constexpr std::size_t kMaxManifestBytes = 512 * kMiB;

// Refuses whatever DecodeManifest would. The state's buffers must have gone to their own file.
absl::StatusOr<std::string> EncodeManifest(const v1::Manifest& manifest);

// The result has a valid spec, a step count for each tensor, and files with plain names.
absl::StatusOr<v1::Manifest> DecodeManifest(const std::string& text);

std::string EncodeHead(const std::string& snapshot);
absl::StatusOr<std::string> DecodeHead(const std::string& text);

}  // namespace paramd::snapshot
