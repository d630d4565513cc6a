// One snapshot in a folder of its own, which needs no cluster. docs/importing.md specifies it.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "core/snapshot/pieces.h"
#include "core/spec.h"
#include "paramd/v1/snapshot.pb.h"

namespace paramd::snapshot {

inline constexpr const char* kPortableManifest = "paramd-snapshot.json";

// Puts a snapshot of the snapshot directory `root` into the new folder `into`, by hard links where
// the file system allows. The folder appears whole and is durable on return. A failure leaves
// nothing, and a crash at most a sibling whose name starts with kTemporaryPrefix, or in S3 a
// folder whose manifest is a placeholder.
absl::Status CopyPortable(const std::filesystem::path& root, const std::string& job,
                          const std::string& name, const std::filesystem::path& into);

// Fills `job`'s pool under the given root, and returns the text of the manifest.
using PoolFiller = std::function<absl::StatusOr<std::string>(const std::filesystem::path& root)>;

// Like CopyPortable, but `fill` supplies the files.
absl::Status WritePortable(const std::string& job, const std::filesystem::path& into,
                           const PoolFiller& fill);

// Whether `folder` is a portable snapshot, even an incomplete one.
absl::StatusOr<bool> LooksPortable(const std::filesystem::path& folder);

// Reads a portable snapshot. Not thread-safe.
class PortableReader {
 public:
  // Reads the manifest and the buffers, and checks the other files' sizes.
  static absl::StatusOr<PortableReader> Open(const std::filesystem::path& folder);
  // Does the same for a snapshot that is still in the snapshot directory `root`.
  static absl::StatusOr<PortableReader> Open(const std::filesystem::path& root,
                                             v1::Manifest manifest);

  // The manifest's state includes the buffers.
  const v1::Manifest& manifest() const { return manifest_; }

  // Checks every byte of every file.
  absl::Status Verify(const Meter& meter = {});

  // Fills host memory with all of a stored part, in its PartDType. It first calls Verify, with the
  // same meter, unless that has succeeded.
  absl::Status Read(TensorId tensor, v1::Part part, View into, const Meter& meter = {});

 private:
  PortableReader(std::filesystem::path folder, v1::Manifest manifest)
      : folder_(std::move(folder)), manifest_(std::move(manifest)) {}

  std::filesystem::path folder_;
  v1::Manifest manifest_;
  PieceLoader load_;  // Empty until the files are verified.
};

}  // namespace paramd::snapshot
