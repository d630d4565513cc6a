#include "core/snapshot/pool.h"

#include <algorithm>
#include <functional>
#include <memory>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "core/dtype.h"
#include "core/file_stream.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::snapshot {
namespace {

bool IsPrivate(const std::filesystem::path& folder) {
  using std::filesystem::perms;
  std::error_code unknown;
  return (std::filesystem::status(folder, unknown).permissions() & perms::others_all) ==
         perms::none;
}

}  // namespace

std::optional<EntryKey> EntryKey::Parse(const std::string& text) {
  const std::vector<std::string> fields = absl::StrSplit(text, absl::MaxSplits('/', 2));
  std::uint64_t number = 0;
  if (fields.size() != 3 || !absl::SimpleAtoi(fields[1], &number)) return std::nullopt;
  return EntryKey{.kind = fields[0], .number = number, .name = fields[2]};
}

std::string EntryKey::ToString() const { return absl::StrCat(kind, "/", number, "/", name); }

absl::StatusOr<v1::SnapshotFile> WritePoolFile(const JobPaths& paths,
                                               v1::SnapshotFile::Content content,
                                               std::vector<PoolEntry> entries) {
  std::ranges::stable_sort(entries, std::greater(),
                           [](const PoolEntry& entry) { return SizeOf(entry.tensor.dtype); });
  std::vector<safetensors::Tensor> tensors;
  tensors.reserve(entries.size());
  for (PoolEntry& entry : entries) tensors.push_back(std::move(entry.tensor));

  v1::SnapshotFile file;
  file.set_name(NewPoolFileName(content));
  file.set_content(content);
  ASSIGN_OR_RETURN(const std::filesystem::path path, paths.PoolFile(file.name()));
  RETURN_IF_ERROR(paths.storage().CreateDirectories(paths.pool(), Visibility::kPrivate));
  ASSIGN_OR_RETURN(const std::unique_ptr<FileWriter> writer,
                   safetensors::Create(path, tensors, {{"format", "pt"}}));
  if (paths.storage().is_file_system() && IsPrivate(paths.pool())) MakePrivate(path);
  for (const PoolEntry& entry : entries) RETURN_IF_ERROR(writer->Append(entry.bytes, entry.read));
  ASSIGN_OR_RETURN(const FileDigest digest, writer->Finish());
  file.set_bytes(digest.bytes);
  file.set_checksum(digest.checksum);
  if (content == v1::SnapshotFile::FROZEN) {
    ASSIGN_OR_RETURN(const auto written, paths.storage().Open(path));
    ASSIGN_OR_RETURN(const std::int64_t modified, written->ModifiedUnixNs());
    file.set_modified_unix_ns(modified);
  }
  return file;
}

absl::StatusOr<std::unique_ptr<Source>> OpenPoolFile(const JobPaths& paths,
                                                     const v1::SnapshotFile& file) {
  ASSIGN_OR_RETURN(const std::filesystem::path path, paths.PoolFile(file.name()));
  absl::StatusOr<std::unique_ptr<Source>> opened = paths.storage().Open(path);
  if (absl::IsNotFound(opened.status())) return DataLoss(Printable(path), " is missing");
  RETURN_IF_ERROR(opened.status());
  ASSIGN_OR_RETURN(const std::uint64_t size, (*opened)->Size());
  if (size != file.bytes()) {
    return DataLoss(Printable(path), size < file.bytes() ? " is truncated" : " is damaged",
                    ": it has ", size, " bytes, not ", file.bytes());
  }
  return opened;
}

absl::Status VerifyPoolFile(const JobPaths& paths, const v1::SnapshotFile& file,
                            const Meter& meter) {
  ASSIGN_OR_RETURN(const auto opened, OpenPoolFile(paths, file));
  ASSIGN_OR_RETURN(const std::string checksum, ChecksumOf(*opened, meter));
  return CompareChecksum(opened->path(), checksum, file);
}

absl::Status CompareChecksum(const std::filesystem::path& path, const std::string& found,
                             const v1::SnapshotFile& file) {
  if (found == file.checksum()) return absl::OkStatus();
  return DataLoss(Printable(path), " is damaged: its checksum does not match the manifest's");
}

absl::Status LinkOrCopy(const JobPaths& from, const JobPaths& to, const v1::SnapshotFile& stored) {
  ASSIGN_OR_RETURN(const auto source, OpenPoolFile(from, stored));
  ASSIGN_OR_RETURN(const std::filesystem::path target, to.PoolFile(stored.name()));
  if (from.storage().is_file_system() && to.storage().is_file_system()) {
    std::error_code error;
    std::filesystem::create_hard_link(source->path(), target, error);
    if (!error) return absl::OkStatus();
  }

  ASSIGN_OR_RETURN(const std::unique_ptr<FileWriter> writer,
                   FileWriter::Create(target, stored.bytes()));
  const auto read = [&](std::uint64_t offset, std::span<std::byte> into) {
    return source->ReadAt(offset, into);
  };
  RETURN_IF_ERROR(writer->Append(stored.bytes(), read));
  ASSIGN_OR_RETURN(const FileDigest digest, writer->Finish());
  return CompareChecksum(source->path(), digest.checksum, stored);
}

}  // namespace paramd::snapshot
