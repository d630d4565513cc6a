#include "client/export_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <functional>
#include <iterator>
#include <map>
#include <numeric>
#include <utility>

#include "core/checkpoint.h"
#include "core/dtype.h"
#include "core/file.h"
#include "core/status.h"
#include "core/text.h"
#include "core/unique_fd.h"

namespace paramd::client {
namespace {

namespace fs = std::filesystem;

constexpr const char* kStagingPrefix = ".paramd-export-";
constexpr const char* kLockName = ".paramd-lock";
constexpr const char* kAdapterFileName = "adapter_model.safetensors";

bool IsWeightFileName(const std::string& name) {
  return name == kSingleWeightFileName || name == kWeightIndexName ||
         IsNumberedWeightFileName(name);
}

absl::StatusOr<bool> SameContent(const fs::path& first, const fs::path& second) {
  ASSIGN_OR_RETURN(File a, File::Open(first));
  ASSIGN_OR_RETURN(File b, File::Open(second));
  if (a.Size() != b.Size()) return false;
  ASSIGN_OR_RETURN(const std::string checksum, ChecksumOf(a));
  ASSIGN_OR_RETURN(const std::string other, ChecksumOf(b));
  return checksum == other;
}

}  // namespace

std::uint64_t ExportedTensor::count() const {
  return std::accumulate(header.shape.begin(), header.shape.end(), std::uint64_t{1},
                         std::multiplies());
}

std::uint64_t ExportedTensor::bytes() const { return count() * SizeOf(header.dtype); }

std::vector<std::span<std::size_t>> SplitBySize(
    std::span<std::size_t> items, absl::FunctionRef<std::uint64_t(std::size_t item)> bytes_of,
    std::uint64_t limit) {
  std::vector<std::span<std::size_t>> runs;
  std::size_t begin = 0;
  std::uint64_t bytes = 0;
  for (std::size_t i = 0; i < items.size(); ++i) {
    const std::uint64_t more = bytes_of(items[i]);
    if (i > begin && bytes + more > limit) {
      runs.push_back(items.subspan(begin, i - begin));
      begin = i;
      bytes = 0;
    }
    bytes += more;
  }
  runs.push_back(items.subspan(begin));
  return runs;
}

// Excludes other processes from a directory. It locks a file inside, because NFS shares those
// locks between hosts but not locks on directories.
class ExportFolder::Lock {
 public:
  // Waits for the holder. On a file system without locks, it excludes nobody.
  static absl::StatusOr<std::unique_ptr<Lock>> Acquire(const fs::path& directory) {
    const fs::path path = directory / kLockName;
    while (true) {
      UniqueFd fd(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666));
      if (!fd.valid()) return ErrnoError("cannot write in " + Printable(directory));
      if (flock(fd.get(), LOCK_EX) != 0 && errno == EINTR) continue;
      // The previous holder removed its file, and a lock on that excludes nobody.
      struct stat held = {};
      struct stat named = {};
      if (fstat(fd.get(), &held) == 0 && stat(path.c_str(), &named) == 0 &&
          held.st_ino == named.st_ino) {
        return std::make_unique<Lock>(path, std::move(fd));
      }
    }
  }

  // Whether nobody holds the lock. Returns false if that cannot be known.
  static bool IsFree(const fs::path& directory) {
    const UniqueFd fd(open((directory / kLockName).c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW));
    return fd.valid() ? flock(fd.get(), LOCK_EX | LOCK_NB) == 0 : errno == ENOENT;
  }

  Lock(fs::path path, UniqueFd fd) : path_(std::move(path)), fd_(std::move(fd)) {}
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock() {
    Remove(path_).IgnoreError();
    flock(fd_.get(), LOCK_UN);  // Closing is not enough if the process has forked.
  }

 private:
  fs::path path_;
  UniqueFd fd_;
};

ExportFolder::ExportFolder(fs::path directory)
    : directory_(std::move(directory)), staging_(directory_ / (kStagingPrefix + RandomHex())) {}

ExportFolder::~ExportFolder() {
  staging_lock_.reset();
  Remove(staging_).IgnoreError();
}

absl::StatusOr<std::unique_ptr<ExportFolder>> ExportFolder::Open(const fs::path& directory) {
  if (!StorageOf(directory).is_file_system()) {
    return InvalidArgument("an export needs a folder on this machine, not ", Quoted(directory));
  }
  RETURN_IF_ERROR(CreateDirectories(directory));
  ASSIGN_OR_RETURN(const std::unique_ptr<Lock> lock, Lock::Acquire(directory));
  std::unique_ptr<ExportFolder> folder(new ExportFolder(directory));
  RETURN_IF_ERROR(folder->RemoveAbandonedStaging());
  RETURN_IF_ERROR(CreateDirectories(folder->staging_));
  ASSIGN_OR_RETURN(folder->staging_lock_, Lock::Acquire(folder->staging_));
  return folder;
}

absl::Status ExportFolder::RemoveAbandonedStaging() const {
  ASSIGN_OR_RETURN(const std::vector<std::string> entries, ListDirectory(directory_));
  for (const std::string& entry : entries) {
    if (entry.starts_with(kStagingPrefix) && Lock::IsFree(directory_ / entry)) {
      Remove(directory_ / entry).IgnoreError();  // Its owner may be doing the same.
    }
  }
  return absl::OkStatus();
}

fs::path ExportFolder::Stage(const std::string& name) {
  names_.push_back(name);
  return staging_ / name;
}

absl::Status ExportFolder::StageText(const std::string& name, const std::string& text) {
  if (IsWeightFileName(name) || name == kAdapterFileName) {
    return FailedPrecondition("the job's export file ", Quoted(name), " has a weight file's name");
  }
  const auto has = [&](const char* other) { return Exists(directory_ / other).value_or(false); };
  if (name == "config.json" && has("adapter_config.json")) {
    return FailedPrecondition(Printable(directory_), " holds an adapter, which from_pretrained ",
                              "would apply to the exported weights; export to another folder");
  }
  if (name == "adapter_config.json" && has("config.json")) {
    return FailedPrecondition(Printable(directory_), " holds a model, which from_pretrained ",
                              "would take for the adapter's base; export to another folder");
  }
  RETURN_IF_ERROR(CreateDirectories(ParentOf(staging_ / name)));
  return WriteNewFile(Stage(name), text);
}

bool ExportFolder::IsStaged(const std::string& name) const {
  return std::ranges::find(names_, name) != names_.end();
}

absl::Status ExportFolder::StageTensors(const std::string& name,
                                        std::span<const ExportedTensor> tensors,
                                        std::span<std::size_t> positions, AppendValues append) {
  // Putting wider dtypes first keeps each tensor aligned.
  std::ranges::stable_sort(positions, std::greater(), [&](std::size_t position) {
    return SizeOf(tensors[position].header.dtype);
  });
  std::vector<safetensors::Tensor> headers;
  for (const std::size_t position : positions) headers.push_back(tensors[position].header);
  ASSIGN_OR_RETURN(const std::unique_ptr<FileWriter> file,
                   safetensors::Create(Stage(name), headers, {{"format", "pt"}}));
  RETURN_IF_ERROR(append(positions, *file));
  return file->Finish().status();
}

absl::Status ExportFolder::StageAdapter(std::span<const ExportedTensor> tensors,
                                        AppendValues append) {
  std::vector<std::size_t> positions(tensors.size());
  std::iota(positions.begin(), positions.end(), 0);
  return StageTensors(kAdapterFileName, tensors, positions, append);
}

absl::Status ExportFolder::StageWeights(std::span<const ExportedTensor> tensors,
                                        std::uint64_t max_file_bytes, AppendValues append) {
  std::vector<std::size_t> positions(tensors.size());
  std::iota(positions.begin(), positions.end(), 0);
  const std::vector<std::span<std::size_t>> files = SplitBySize(
      positions, [&](std::size_t position) { return tensors[position].bytes(); }, max_file_bytes);
  std::map<std::string, std::string> file_names;
  std::uint64_t parameters = 0;
  std::uint64_t bytes = 0;
  for (std::size_t i = 0; i < files.size(); ++i) {
    const std::string name = WeightFileName(i, files.size());
    for (const std::size_t position : files[i]) {
      const ExportedTensor& tensor = tensors[position];
      file_names[tensor.header.name] = name;
      bytes += tensor.bytes();
      if (tensor.is_parameter) parameters += tensor.count();
    }
    RETURN_IF_ERROR(StageTensors(name, tensors, files[i], append));
  }
  if (files.size() == 1) return absl::OkStatus();
  return WriteNewFile(Stage(kWeightIndexName), FormatWeightIndex(file_names, parameters, bytes));
}

// Whether publishing would change a file that the folder's index names. A file with equal content
// does not count, because one rank may be loading the export that another rank now repeats.
absl::StatusOr<bool> ExportFolder::ReplacesIndexedWeights() const {
  for (const std::string& name : names_) {
    if (!IsNumberedWeightFileName(name)) continue;
    ASSIGN_OR_RETURN(const bool exists, Exists(directory_ / name));
    if (exists && !SameContent(staging_ / name, directory_ / name).value_or(false)) return true;
  }
  return false;
}

absl::StatusOr<std::vector<std::string>> ExportFolder::Publish() {
  ASSIGN_OR_RETURN(const std::unique_ptr<Lock> lock, Lock::Acquire(directory_));
  ASSIGN_OR_RETURN(const std::vector<std::string> entries, ListDirectory(directory_));
  std::vector<std::string> stale = superseded_;
  if (!IsStaged(kAdapterFileName)) {
    std::ranges::copy_if(entries, std::back_inserter(stale), IsWeightFileName);
  }
  std::erase_if(stale, [&](const std::string& name) { return IsStaged(name); });
  for (const std::vector<std::string>* names : {&names_, &stale}) {
    for (const std::string& name : *names) {
      std::error_code error;
      if (fs::is_directory(directory_ / name, error)) {
        return FailedPrecondition("the directory ", Printable(directory_ / name), " is in the way");
      }
      RETURN_IF_ERROR(CreateDirectories(ParentOf(directory_ / name)));
    }
  }

  // A crash among the renames must not leave an index over a mix of old and new weights.
  ASSIGN_OR_RETURN(const bool mixes, ReplacesIndexedWeights());
  if (mixes) {
    RETURN_IF_ERROR(Remove(directory_ / kWeightIndexName));
    RETURN_IF_ERROR(SyncDirectory(directory_));
  }
  for (const std::string& name : names_) {
    if (name == names_.back()) RETURN_IF_ERROR(SyncDirectory(directory_));
    RETURN_IF_ERROR(Rename(staging_ / name, directory_ / name));
    if (fs::path(name).has_parent_path())
      RETURN_IF_ERROR(SyncDirectory(ParentOf(directory_ / name)));
  }
  for (const std::string& name : stale) RETURN_IF_ERROR(Remove(directory_ / name));
  RETURN_IF_ERROR(SyncDirectory(directory_));
  return names_;
}

}  // namespace paramd::client
