#include "core/snapshot/portable.h"

#include <memory>
#include <system_error>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "core/dtype.h"
#include "core/file.h"
#include "core/file_stream.h"
#include "core/snapshot/buffers.h"
#include "core/snapshot/layout.h"
#include "core/snapshot/manifest.h"
#include "core/snapshot/pool.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::snapshot {
namespace {

namespace fs = std::filesystem;

absl::Status CheckAbsent(const fs::path& path) {
  ASSIGN_OR_RETURN(const bool taken, StorageOf(path).Exists(path));
  return taken ? AlreadyExists(Printable(path), " exists already") : absl::OkStatus();
}

absl::Status WriteAndRename(const std::string& job, const fs::path& target,
                            const PoolFiller& fill) {
  fs::path unfinished = ParentOf(target) / (kTemporaryPrefix + RandomHex());
  absl::Cleanup withdraw = [&] { Remove(unfinished).IgnoreError(); };
  ASSIGN_OR_RETURN(const JobPaths to, JobPaths::Of(unfinished, job));
  RETURN_IF_ERROR(CreateDirectories(to.pool()));
  ASSIGN_OR_RETURN(const std::string manifest, fill(unfinished));
  RETURN_IF_ERROR(SyncDirectory(to.pool()));
  RETURN_IF_ERROR(WriteNewFile(unfinished / kPortableManifest, manifest));
  RETURN_IF_ERROR(SyncDirectory(unfinished));
  RETURN_IF_ERROR(Rename(unfinished, target));
  unfinished = target;
  RETURN_IF_ERROR(SyncDirectory(ParentOf(target)));
  std::move(withdraw).Cancel();
  return absl::OkStatus();
}

// For a storage without renames. A placeholder for the manifest keeps other writers out.
absl::Status WriteInPlace(const std::string& job, const fs::path& target, const PoolFiller& fill) {
  ASSIGN_OR_RETURN(const JobPaths to, JobPaths::Of(target, job));
  const Storage& storage = to.storage();
  const fs::path path = target / kPortableManifest;
  RETURN_IF_ERROR(storage.WriteFileAtomically(path, "unfinished " + RandomHex(),
                                              [&] { return CheckAbsent(path); }));
  absl::Cleanup withdraw = [&] {
    if (storage.Remove(to.pool()).ok()) storage.Remove(path).IgnoreError();
  };
  ASSIGN_OR_RETURN(const std::string manifest, fill(target));
  RETURN_IF_ERROR(storage.WriteFileAtomically(path, manifest, {}));
  std::move(withdraw).Cancel();
  return absl::OkStatus();
}

}  // namespace

absl::Status CopyPortable(const fs::path& root, const std::string& job, const std::string& name,
                          const fs::path& into) {
  ASSIGN_OR_RETURN(const JobPaths from, JobPaths::Of(root, job));
  ASSIGN_OR_RETURN(const ManifestFile source, ReadManifest(from, job, name));
  return WritePortable(job, into, [&](const fs::path& unfinished) -> absl::StatusOr<std::string> {
    ASSIGN_OR_RETURN(const JobPaths to, JobPaths::Of(unfinished, job));
    for (const v1::SnapshotFile& file : source.manifest.files()) {
      RETURN_IF_ERROR(LinkOrCopy(from, to, file));
    }
    return source.text;
  });
}

absl::Status WritePortable(const std::string& job, const fs::path& into, const PoolFiller& fill) {
  const fs::path target = into.has_filename() ? into : into.parent_path();
  RETURN_IF_ERROR(CheckAbsent(target));
  return StorageOf(target).is_file_system() ? WriteAndRename(job, target, fill)
                                            : WriteInPlace(job, target, fill);
}

absl::StatusOr<bool> LooksPortable(const fs::path& folder) {
  const Storage& storage = StorageOf(folder);
  const absl::StatusOr<bool> has_manifest = storage.Exists(folder / kPortableManifest);
  if (has_manifest.value_or(false)) return true;
  // A caller could try other formats in a file system, but not in S3.
  if (!storage.is_file_system()) RETURN_IF_ERROR(has_manifest.status());
  // Without its manifest, a copy has nothing but the pool.
  const auto entries = storage.ListDirectory(folder);
  return entries.ok() && entries->size() == 1 && folder / entries->front() == JobsDirectory(folder);
}

absl::StatusOr<PortableReader> PortableReader::Open(const fs::path& folder) {
  ASSIGN_OR_RETURN(ManifestFile stored, ReadManifestFile(folder / kPortableManifest));
  return Open(folder, std::move(stored.manifest));
}

absl::StatusOr<PortableReader> PortableReader::Open(const fs::path& root, v1::Manifest manifest) {
  ASSIGN_OR_RETURN(const JobPaths paths, JobPaths::Of(root, manifest.job()));
  for (const v1::SnapshotFile& file : manifest.files()) {
    if (file.content() == v1::SnapshotFile::BUFFERS) {
      ASSIGN_OR_RETURN(*manifest.mutable_state()->mutable_buffers(), LoadBuffers(paths, file));
    } else {
      RETURN_IF_ERROR(OpenPoolFile(paths, file).status());
    }
  }
  return PortableReader(root, std::move(manifest));
}

absl::Status PortableReader::Read(TensorId tensor, v1::Part part, View into, const Meter& meter) {
  ASSIGN_OR_RETURN(const v1::DType dtype, PartDType(manifest_.spec(), tensor, part));
  const v1::TensorSpec& spec = TensorOf(manifest_.spec(), tensor);
  const std::uint64_t count =
      IsState(part) ? StateBytesOf(manifest_.state().state_bytes(), tensor) : ElementCount(spec);
  if (!into.on_host() || into.size() != count * SizeOf(dtype)) {
    return InvalidArgument(Quoted(spec.name()), " needs host memory for ", count, " elements of ",
                           DTypeName(dtype));
  }
  if (!load_) RETURN_IF_ERROR(Verify(meter));
  const PieceMemory piece{.tensor = spec.name(),
                          .part = part,
                          .dtype = dtype,
                          .offset = 0,
                          .memory = into,
                          .frozen = !spec.trainable()};
  return Annotate(load_(piece, meter), Printable(folder_));
}

absl::Status PortableReader::Verify(const Meter& meter) {
  for (const v1::SnapshotFile& file : manifest_.files()) {
    if (file.content() == v1::SnapshotFile::BUFFERS) continue;
    RETURN_IF_ERROR(VerifyFile(folder_, manifest_.job(), file, meter));
  }
  std::vector<std::string> names;
  for (const v1::TensorSpec& tensor : manifest_.spec().tensors()) names.push_back(tensor.name());
  ASSIGN_OR_RETURN(load_, IndexPieces(folder_, manifest_.job(), manifest_.files(), names));
  return absl::OkStatus();
}

}  // namespace paramd::snapshot
