// The thin layer over the file system. Errors name the file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "core/source.h"
#include "core/unique_fd.h"

namespace paramd {

// Who may use a new file or directory: whoever the umask allows, or only this process's user.
enum class Visibility : std::uint8_t { kOrdinary, kPrivate };

// An open regular file.
class File final : public Source {
 public:
  // Transfers bypass the page cache only if address, offset and size are multiples of this.
  static constexpr std::size_t kDirectAlignment = 4096;

  // Opens the file for reading. Fails with NOT_FOUND if it is missing.
  static absl::StatusOr<File> Open(const std::filesystem::path& path);
  // Creates the file for writing. Fails with ALREADY_EXISTS instead of overwriting anything.
  static absl::StatusOr<File> Create(const std::filesystem::path& path,
                                     Visibility visibility = Visibility::kOrdinary);

  const std::filesystem::path& path() const override { return path_; }
  absl::StatusOr<std::uint64_t> Size() const override;
  absl::StatusOr<std::int64_t> ModifiedUnixNs() const override;
  void ExpectFreshScan() override;
  absl::Status ReadAt(std::uint64_t offset, std::span<std::byte> into) override;

  // Asks for direct transfers. They end at the first one that the file system cannot make directly.
  void BypassCache();
  bool bypasses_cache() const { return direct_; }

  // Claims the space ahead of time where the file system can, so that a full disk shows at once.
  absl::Status Reserve(std::uint64_t bytes);

  // Writes all the bytes, or fails.
  absl::Status WriteAt(std::uint64_t offset, std::span<const std::byte> bytes);

  absl::Status Sync();
  // Must be the last call. Some network file systems report a failed write only here.
  absl::Status Close();

 private:
  File(std::filesystem::path path, UniqueFd fd) : path_(std::move(path)), fd_(std::move(fd)) {}

  // Whether the system call that just failed is worth another try.
  bool PrepareRetry();

  std::filesystem::path path_;
  UniqueFd fd_;
  bool direct_ = false;
};

// Fails with NOT_FOUND if the file is missing, and OUT_OF_RANGE if it exceeds `max_bytes`.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path, std::size_t max_bytes);

// Creates a file whose content is durable; its name is not until the directory is synced. On
// failure nothing is left.
absl::Status WriteNewFile(const std::filesystem::path& path, const std::string& content,
                          Visibility visibility = Visibility::kOrdinary);

// Replaces the file with a private one, which is durable on return. A crash leaves the old content
// or the new, and perhaps a sibling whose name starts with kTemporaryPrefix. `may_replace`, if set,
// is called just before the rename, and its error keeps the old content.
absl::Status WriteFileAtomically(const std::filesystem::path& path, const std::string& content,
                                 const std::function<absl::Status()>& may_replace = {});
inline constexpr const char* kTemporaryPrefix = ".tmp-";

// Creates the missing parents too. The directories are durable on return.
absl::Status CreateDirectories(const std::filesystem::path& path,
                               Visibility visibility = Visibility::kOrdinary);

// Removes the group's and others' permissions from an existing file or directory. It does nothing
// if the mount fixes the permissions, or if the path belongs to another user.
void MakePrivate(const std::filesystem::path& path);

// The names in a directory, sorted. A missing directory has none.
absl::StatusOr<std::vector<std::string>> ListDirectory(const std::filesystem::path& path);

// False only if the path is known to be absent.
absl::StatusOr<bool> Exists(const std::filesystem::path& path);

// These two are durable only once the directory is synced. Remove takes a file or a whole tree,
// follows no link, and accepts a missing path.
absl::Status Rename(const std::filesystem::path& from, const std::filesystem::path& to);
absl::Status Remove(const std::filesystem::path& path);

absl::Status SyncDirectory(const std::filesystem::path& path);

// The directory that holds `path`: "." for a bare name.
std::filesystem::path ParentOf(const std::filesystem::path& path);

}  // namespace paramd
