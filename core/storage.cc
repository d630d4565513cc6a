// The file system as a Storage, and the choice among storages.
#include "core/storage.h"

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "core/limits.h"
#include "core/mutex.h"
#include "core/s3/address.h"
#include "core/s3/storage.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd {
namespace {

// It bypasses the page cache, which is faster for data that must be synced.
class FileSink final : public Sink {
 public:
  explicit FileSink(File file) : file_(std::move(file)) {}
  ~FileSink() override {
    if (!finished_) Remove(file_.path()).IgnoreError();
  }

  absl::Status Prepare(std::uint64_t bytes) {
    RETURN_IF_ERROR(file_.Reserve(bytes));
    file_.BypassCache();
    return absl::OkStatus();
  }

  // With only one part queued, the disk would idle whenever the filling thread waits for a core.
  Pace pace() const override { return {.part_bytes = kPartBytes, .threads = 1, .queued_parts = 3}; }

  absl::Status WritePart(std::uint64_t offset, std::span<const std::byte> bytes) override {
    if (!file_.bypasses_cache() && offset > 0 && offset % kSyncEveryBytes == 0) {
      RETURN_IF_ERROR(file_.Sync());
    }
    written_ = offset + bytes.size();
    // An unaligned tail is written separately, because it cannot bypass the cache.
    const std::size_t aligned = bytes.size() - (bytes.size() % File::kDirectAlignment);
    RETURN_IF_ERROR(file_.WriteAt(offset, bytes.first(aligned)));
    return file_.WriteAt(offset + aligned, bytes.subspan(aligned));
  }

  absl::Status Finish(std::span<const std::byte> rest) override {
    RETURN_IF_ERROR(WritePart(written_, rest));
    RETURN_IF_ERROR(file_.Sync());
    RETURN_IF_ERROR(file_.Close());
    RETURN_IF_ERROR(SyncDirectory(ParentOf(file_.path())));
    finished_ = true;
    return absl::OkStatus();
  }

 private:
  static constexpr std::uint64_t kPartBytes = 8 * kMiB;
  // Where writes cannot bypass the cache, regular syncs keep the last one short, and keep reported
  // progress close to what is on the disk.
  static constexpr std::uint64_t kSyncEveryBytes = 16 * kPartBytes;

  File file_;
  std::uint64_t written_ = 0;
  bool finished_ = false;
};

// Does in `folder` what snapshots do: syncs, replaces a file by renaming, and renames a directory.
absl::Status TryOperations(const std::filesystem::path& folder) {
  RETURN_IF_ERROR(CreateDirectories(folder / "before", Visibility::kPrivate));
  RETURN_IF_ERROR(WriteFileAtomically(folder / "before/file", "old"));
  RETURN_IF_ERROR(WriteFileAtomically(folder / "before/file", "new"));
  RETURN_IF_ERROR(Rename(folder / "before", folder / "after"));
  ASSIGN_OR_RETURN(const std::string content, ReadFile(folder / "after/file", kKiB));
  if (content != "new") return DataLoss("a file that was replaced has its old content");
  return Remove(folder);
}

class FileSystem final : public Storage {
 public:
  bool is_file_system() const override { return true; }

  absl::Status Probe(const Path& root) const override {
    const Path folder = root / (kTemporaryPrefix + RandomHex());
    const absl::Cleanup remove = [&] { Remove(folder).IgnoreError(); };
    const absl::Status status = TryOperations(folder);
    // Jobs can be loaded from a full disk, and deleting snapshots makes room on it.
    if (absl::IsResourceExhausted(status)) return absl::OkStatus();
    return Annotate(status, absl::StrCat("the file system of ", Quoted(root),
                                         " cannot hold snapshots, which need writes, syncs and "
                                         "renames of files and directories"));
  }

  absl::StatusOr<std::unique_ptr<Source>> Open(const Path& path) const override {
    ASSIGN_OR_RETURN(File file, File::Open(path));
    return std::make_unique<File>(std::move(file));
  }
  absl::StatusOr<std::string> ReadFile(const Path& path, std::size_t max_bytes) const override {
    return paramd::ReadFile(path, max_bytes);
  }
  absl::StatusOr<std::vector<std::string>> ListDirectory(const Path& path) const override {
    return paramd::ListDirectory(path);
  }
  absl::StatusOr<bool> Exists(const Path& path) const override { return paramd::Exists(path); }

  absl::StatusOr<std::unique_ptr<Sink>> Create(const Path& path,
                                               std::uint64_t bytes) const override {
    ASSIGN_OR_RETURN(File file, File::Create(path));
    auto sink = std::make_unique<FileSink>(std::move(file));
    RETURN_IF_ERROR(sink->Prepare(bytes));
    return sink;
  }
  absl::Status WriteFileAtomically(const Path& path, const std::string& content,
                                   const Permit& permit) const override {
    return paramd::WriteFileAtomically(path, content, permit);
  }
  absl::Status CreateDirectories(const Path& path, Visibility visibility) const override {
    return paramd::CreateDirectories(path, visibility);
  }
  absl::Status SyncDirectory(const Path& path) const override {
    return paramd::SyncDirectory(path);
  }

  absl::Status Remove(const Path& path) const override { return paramd::Remove(path); }
  absl::Status RemoveUnfinished(const Path& directory, const Permit& permit) const override {
    ASSIGN_OR_RETURN(std::vector<std::string> names, ListDirectory(directory));
    std::erase_if(names, [](const auto& name) { return !name.starts_with(kTemporaryPrefix); });
    if (!names.empty() && permit) RETURN_IF_ERROR(permit());
    for (const std::string& name : names) RETURN_IF_ERROR(Remove(directory / name));
    return absl::OkStatus();
  }
};

struct MountTable {
  Mutex mutex;
  std::vector<const Mount*> mounts ABSL_GUARDED_BY(mutex);
};

MountTable& TheMountTable() {
  static auto* const kTable = new MountTable();
  return *kTable;
}

}  // namespace

Mount::Mount(std::filesystem::path root, const Storage& storage)
    : root_(std::move(root)), storage_(storage) {
  MountTable& table = TheMountTable();
  const MutexLock lock(table.mutex);
  table.mounts.push_back(this);
}

Mount::~Mount() {
  MountTable& table = TheMountTable();
  const MutexLock lock(table.mutex);
  std::erase(table.mounts, this);
}

const Storage& StorageOf(const std::filesystem::path& path) {
  // Only URLs are mounted, so a process that forks never waits for this lock over a plain path.
  if (path.native().find("://") != std::string::npos) {
    MountTable& table = TheMountTable();
    const MutexLock lock(table.mutex);
    for (const Mount* mount : table.mounts) {
      const std::filesystem::path& root = mount->root();
      if (path == root || path.native().starts_with(root.native() + "/")) return mount->storage();
    }
  }
  // It is never destroyed, since threads may still use it while the process exits.
  static const auto* const kFileSystem = new FileSystem();
  return s3::IsInS3(path) ? s3::TheStorage() : *kFileSystem;
}

}  // namespace paramd
