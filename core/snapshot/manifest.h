// The files of manifests and heads. Decoding errors, such as "is damaged: ...", are worded to
// follow the file's name.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "core/limits.h"
#include "core/snapshot/layout.h"
#include "paramd/v1/snapshot.pb.h"

namespace paramd::snapshot {

inline constexpr std::size_t kMaxManifestBytes = 512 * kMiB;

// Refuses whatever DecodeManifest would refuse. The state's buffers must have been moved to their
// own file.
absl::StatusOr<std::string> EncodeManifest(const v1::Manifest& manifest);

// The result has a valid spec, a step count for each tensor, and files with plain names.
absl::StatusOr<v1::Manifest> DecodeManifest(const std::string& text);

struct ManifestFile {
  std::string text;
  v1::Manifest manifest;
};

// Errors name the file, and are NOT_FOUND if it is missing.
absl::StatusOr<ManifestFile> ReadManifestFile(const std::filesystem::path& path);

// Reads a manifest from the snapshot directory, and checks that it describes that snapshot.
absl::StatusOr<ManifestFile> ReadManifest(const JobPaths& paths, const std::string& job,
                                          const std::string& name);

// A head holds this while its job is deleted file by file. Decoding it is an error that says so.
inline constexpr const char* kHeadOfDeletedJob = "deleted\n";

std::string EncodeHead(const std::string& snapshot);
absl::StatusOr<std::string> DecodeHead(const std::string& text);

// Returns an empty name if the job has no head.
absl::StatusOr<std::string> ReadHead(const JobPaths& paths);

}  // namespace paramd::snapshot
