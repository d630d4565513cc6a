#include "core/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "core/status.h"
#include "core/text.h"

namespace paramd {
namespace {

namespace fs = std::filesystem;

absl::Status PathError(const char* verb, const fs::path& path, int number = errno) {
  return ErrnoError(absl::StrCat("cannot ", verb, " ", Printable(path)), number);
}

}  // namespace

absl::StatusOr<File> File::Open(const fs::path& path) {
  // Without O_NONBLOCK, a named pipe in the file's place would block for ever.
  UniqueFd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat facts = {};
  if (!fd.valid() || fstat(fd.get(), &facts) != 0) return PathError("open", path);
  if (!S_ISREG(facts.st_mode)) return FailedPrecondition(Printable(path), " is not a regular file");
  return File(path, std::move(fd));
}

absl::StatusOr<File> File::Create(const fs::path& path, Visibility visibility) {
  const mode_t mode = visibility == Visibility::kPrivate ? 0600 : 0666;
  UniqueFd fd(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  if (!fd.valid()) return PathError("create", path);
  return File(path, std::move(fd));
}

absl::StatusOr<std::uint64_t> File::Size() const {
  struct stat facts = {};
  if (fstat(fd_.get(), &facts) != 0) return PathError("examine", path_);
  return static_cast<std::uint64_t>(facts.st_size);
}

absl::StatusOr<std::int64_t> File::ModifiedUnixNs() const {
  struct stat facts = {};
  if (fstat(fd_.get(), &facts) != 0) return PathError("examine", path_);
  // The arithmetic is unsigned, so that an absurd date wraps around instead of overflowing.
  return static_cast<std::int64_t>(
      (static_cast<std::uint64_t>(facts.st_mtim.tv_sec) * 1'000'000'000) +
      static_cast<std::uint64_t>(facts.st_mtim.tv_nsec));
}

void File::BypassCache() { direct_ = fcntl(fd_.get(), F_SETFL, O_DIRECT) == 0; }

void File::ExpectFreshScan() {
  posix_fadvise(fd_.get(), 0, 0, POSIX_FADV_DONTNEED);
  posix_fadvise(fd_.get(), 0, 0, POSIX_FADV_SEQUENTIAL);
}

bool File::PrepareRetry() {
  if (errno == EINVAL && std::exchange(direct_, false)) return fcntl(fd_.get(), F_SETFL, 0) == 0;
  return errno == EINTR;
}

absl::Status File::Reserve(std::uint64_t bytes) {
  if (fallocate(fd_.get(), 0, 0, static_cast<off_t>(bytes)) == 0) return absl::OkStatus();
  if (errno != ENOSPC && errno != EDQUOT && errno != EFBIG) return absl::OkStatus();
  const int number = errno;
  return PathError(absl::StrCat("write ", FormatBytes(bytes), " to").c_str(), path_, number);
}

absl::Status File::ReadAt(std::uint64_t offset, std::span<std::byte> into) {
  while (!into.empty()) {
    const ssize_t count = pread(fd_.get(), into.data(), into.size(), static_cast<off_t>(offset));
    if (count == 0) return DataLoss(Printable(path_), " is truncated: it has no byte ", offset);
    if (count < 0) {
      if (PrepareRetry()) continue;
      return PathError("read", path_);
    }
    offset += static_cast<std::uint64_t>(count);
    into = into.subspan(static_cast<std::size_t>(count));
  }
  return absl::OkStatus();
}

absl::Status File::WriteAt(std::uint64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(fd_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count == 0) return PathError("write", path_, ENOSPC);
    if (count < 0) {
      if (PrepareRetry()) continue;
      return PathError("write", path_);
    }
    offset += static_cast<std::uint64_t>(count);
    bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
  return absl::OkStatus();
}

absl::Status File::Sync() {
  return fsync(fd_.get()) == 0 ? absl::OkStatus() : PathError("sync", path_);
}

absl::Status File::Close() {
  return close(fd_.release()) == 0 ? absl::OkStatus() : PathError("close", path_);
}

absl::StatusOr<std::string> ReadFile(const fs::path& path, std::size_t max_bytes) {
  ASSIGN_OR_RETURN(File file, File::Open(path));
  ASSIGN_OR_RETURN(const std::uint64_t size, file.Size());
  if (size > max_bytes) {
    return absl::OutOfRangeError(
        absl::StrCat(Printable(path), " is larger than ", FormatBytes(max_bytes)));
  }
  std::string content(size, '\0');
  RETURN_IF_ERROR(file.ReadAt(0, std::as_writable_bytes(std::span(content))));
  return content;
}

absl::Status WriteNewFile(const fs::path& path, const std::string& content, Visibility visibility) {
  ASSIGN_OR_RETURN(File file, File::Create(path, visibility));
  absl::Status status = file.WriteAt(0, std::as_bytes(std::span(content)));
  if (status.ok()) status = file.Sync();
  if (status.ok()) status = file.Close();
  if (!status.ok()) Remove(path).IgnoreError();
  return status;
}

absl::Status WriteFileAtomically(const fs::path& path, const std::string& content,
                                 const std::function<absl::Status()>& may_replace) {
  const fs::path temporary = ParentOf(path) / (kTemporaryPrefix + RandomHex());
  RETURN_IF_ERROR(Annotate(WriteNewFile(temporary, content, Visibility::kPrivate),
                           "writing " + Printable(path)));
  absl::Status status = may_replace ? may_replace() : absl::OkStatus();
  if (status.ok()) status = Rename(temporary, path);
  if (!status.ok()) {
    Remove(temporary).IgnoreError();
    return status;
  }
  return SyncDirectory(ParentOf(path));
}

absl::Status CreateDirectories(const fs::path& path, Visibility visibility) {
  if (path.empty()) return InvalidArgument("the directory name is empty");
  fs::path prefix;
  for (const fs::path& component : path) {
    prefix /= component;
    std::error_code error;
    if (fs::is_directory(prefix, error)) continue;
    if (mkdir(prefix.c_str(), visibility == Visibility::kPrivate ? 0700 : 0777) != 0) {
      if (errno != EEXIST) return PathError("create the directory", prefix);
      // Another process may have just made it.
      if (!fs::is_directory(prefix, error)) {
        return FailedPrecondition(Printable(prefix), " is not a directory");
      }
    }
    RETURN_IF_ERROR(SyncDirectory(ParentOf(prefix)));
  }
  return absl::OkStatus();
}

void MakePrivate(const fs::path& path) {
  std::error_code ignored;
  fs::permissions(path, fs::perms::group_all | fs::perms::others_all, fs::perm_options::remove,
                  ignored);
}

absl::StatusOr<std::vector<std::string>> ListDirectory(const fs::path& path) {
  std::vector<std::string> names;
  std::error_code error;
  fs::directory_iterator entry(path, error);
  if (error == std::errc::no_such_file_or_directory) return names;
  for (; !error && entry != fs::directory_iterator(); entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error) return PathError("list", path, error.value());
  std::ranges::sort(names);
  return names;
}

absl::StatusOr<bool> Exists(const fs::path& path) {
  struct stat facts = {};
  if (lstat(path.c_str(), &facts) == 0) return true;
  if (errno == ENOENT || errno == ENOTDIR) return false;
  return PathError("examine", path);
}

absl::Status Rename(const fs::path& from, const fs::path& to) {
  return std::rename(from.c_str(), to.c_str()) == 0 ? absl::OkStatus() : PathError("replace", to);
}

absl::Status Remove(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  return error ? PathError("remove", path, error.value()) : absl::OkStatus();
}

absl::Status SyncDirectory(const fs::path& path) {
  const UniqueFd fd(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // EINVAL comes from network file systems whose directories need no syncing.
  if (!fd.valid() || (fsync(fd.get()) != 0 && errno != EINVAL)) return PathError("sync", path);
  return absl::OkStatus();
}

fs::path ParentOf(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

}  // namespace paramd
