// Where snapshots are kept: in a file system, in S3, or with another daemon. Errors name the file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/file.h"
#include "core/source.h"

namespace paramd {

// A new file of a known size, which is written in parts. Unless Finish succeeds, the destructor
// removes what was written.
class Sink {
 public:
  struct Pace {
    std::uint64_t part_bytes;
    std::size_t threads;       // How many parts may be written at once. With 1, they come in order.
    std::size_t queued_parts;  // How many it is worth having ready for those threads.
  };

  virtual ~Sink() = default;

  virtual Pace pace() const = 0;
  virtual absl::Status WritePart(std::uint64_t offset, std::span<const std::byte> bytes) = 0;
  // Comes after all whole parts, with what is left. Makes the file and its name durable.
  virtual absl::Status Finish(std::span<const std::byte> rest) = 0;
};

// What file.h says of the functions with the same names holds here too. Thread-safe.
class Storage {
 public:
  using Path = std::filesystem::path;
  // It is called just before a change, and its error prevents that.
  using Permit = std::function<absl::Status()>;

  virtual ~Storage() = default;

  // Only a file system has renames, hard links and modes, or empty directories.
  virtual bool is_file_system() const = 0;
  // Fails unless the storage does, in the existing directory `root`, all that snapshots rely on.
  virtual absl::Status Probe(const Path& root) const = 0;

  virtual absl::StatusOr<std::unique_ptr<Source>> Open(const Path& path) const = 0;
  virtual absl::StatusOr<std::string> ReadFile(const Path& path, std::size_t max_bytes) const = 0;
  virtual absl::StatusOr<std::vector<std::string>> ListDirectory(const Path& path) const = 0;
  virtual absl::StatusOr<bool> Exists(const Path& path) const = 0;

  // Nothing may have that name yet.
  virtual absl::StatusOr<std::unique_ptr<Sink>> Create(const Path& path,
                                                       std::uint64_t bytes) const = 0;
  virtual absl::Status WriteFileAtomically(const Path& path, const std::string& content,
                                           const Permit& permit) const = 0;
  virtual absl::Status CreateDirectories(const Path& path, Visibility visibility) const = 0;
  virtual absl::Status SyncDirectory(const Path& path) const = 0;

  virtual absl::Status Remove(const Path& path) const = 0;
  // Removes what writes that broke off have left in the directory, and perhaps below it. `permit`
  // is asked once that has been listed, if there is any.
  virtual absl::Status RemoveUnfinished(const Path& directory, const Permit& permit) const = 0;
};

// Whether the storage has not answered, and may again. A write that fails so may yet take effect.
inline bool IsOutage(const absl::Status& status) { return absl::IsInternal(status); }

// A path that starts with "s3://" is in S3, and one below a Mount is in that storage.
const Storage& StorageOf(const std::filesystem::path& path);

// While it lives, the URL `root` and the paths below it are in `storage`. It must outlive their
// every use.
class Mount {
 public:
  Mount(std::filesystem::path root, const Storage& storage);
  ~Mount();
  Mount(const Mount&) = delete;
  Mount& operator=(const Mount&) = delete;

  const std::filesystem::path& root() const { return root_; }
  const Storage& storage() const { return storage_; }

 private:
  const std::filesystem::path root_;
  const Storage& storage_;
};

}  // namespace paramd
