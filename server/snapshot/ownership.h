// Keeps a snapshot directory to one cluster at a time.
//
// A successor takes over at once if the last owner has stopped, or was killed on this machine, and
// otherwise after a silence. An owner checks its right just before each change, so one that was
// displaced writes and deletes nothing.
#pragma once

#include <chrono>
#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace paramd::snapshot {

// The name of the file that holds a directory's id.
inline constexpr const char* kIdFile = "id";

// The right to change a snapshot directory. It ends with this object, or when a successor takes it.
// Thread-safe.
class Ownership {
 public:
  virtual ~Ownership() = default;

  // The name that marks the directory as this owner's. In a file system it is a file's.
  virtual const std::string& owner_file() const = 0;

  // Looks at the directory, and fails if it is absent or has another owner.
  virtual absl::Status Check() = 0;

  // Whether a check has found that a successor owns the directory. Once true, it stays true.
  virtual bool displaced() const = 0;
};

// The errors for a cluster that cannot take the directory, and for one that has lost it.
absl::Status OwnedByAnother(const std::filesystem::path& root);
absl::Status TakenOver(const std::filesystem::path& root);

// Takes the existing directory `root` of a file system, and gives it an id if it has none. Fails if
// its owner is running. An owner that gives no sign of life for `longest_silence` is displaced.
absl::StatusOr<std::unique_ptr<Ownership>> TakeOwnership(
    const std::filesystem::path& root,
    std::chrono::milliseconds longest_silence = std::chrono::seconds(3));

// Fails unless `root` holds the coordinator's owner file. A shard checks this before it writes.
absl::Status CheckOwnerFile(const std::filesystem::path& root, const std::string& owner_file);

// The random id of the snapshot directory `root`, by which shards know that they share it.
absl::StatusOr<std::string> ReadDirectoryId(const std::filesystem::path& root);
absl::StatusOr<std::string> ReadOrCreateDirectoryId(const std::filesystem::path& root);

}  // namespace paramd::snapshot
