#include "core/file_stream.h"

#include <algorithm>
#include <cstring>
#include <new>
#include <utility>
#include <vector>

#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd {
namespace {

constexpr std::uint64_t kLargestTransfer = 8 * kMiB;
constexpr std::uint64_t kScanBytes = 256 * kKiB;  // Still in the CPU's cache when it is hashed.
constexpr std::align_val_t kAlignment{File::kDirectAlignment};

}  // namespace

DirectBuffer::DirectBuffer(std::uint64_t file_bytes)
    : size_(std::min(kLargestTransfer,
                     file_bytes - (file_bytes % File::kDirectAlignment) + File::kDirectAlignment)),
      memory_(static_cast<std::byte*>(::operator new(size_, kAlignment))) {}

void DirectBuffer::Free::operator()(std::byte* memory) const {
  ::operator delete(memory, kAlignment);
}

absl::StatusOr<std::unique_ptr<FileWriter>> FileWriter::Create(const std::filesystem::path& path,
                                                               std::uint64_t bytes) {
  ASSIGN_OR_RETURN(File file, File::Create(path));
  std::unique_ptr<FileWriter> writer(new FileWriter(std::move(file), bytes));
  RETURN_IF_ERROR(writer->file_.Reserve(bytes));
  writer->file_.BypassCache();
  return writer;
}

FileWriter::FileWriter(File file, std::uint64_t bytes)
    : file_(std::move(file)), size_(bytes), buffer_(bytes) {}

FileWriter::~FileWriter() {
  if (!finished_) Remove(file_.path()).IgnoreError();
}

absl::Status FileWriter::Append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const std::span<std::byte> room = buffer_.bytes().subspan(buffered_);
    const std::size_t count = std::min(room.size(), bytes.size());
    std::memcpy(room.data(), bytes.data(), count);
    buffered_ += count;
    bytes = bytes.subspan(count);
    if (count == room.size()) RETURN_IF_ERROR(Flush());
  }
  return absl::OkStatus();
}

absl::Status FileWriter::Flush() {
  const std::span<const std::byte> bytes = buffer_.bytes().first(buffered_);
  checksum_.Add(bytes);
  // A ragged end goes on its own, because it cannot bypass the cache.
  const std::size_t aligned = bytes.size() - (bytes.size() % File::kDirectAlignment);
  RETURN_IF_ERROR(file_.WriteAt(written_, bytes.first(aligned)));
  RETURN_IF_ERROR(file_.WriteAt(written_ + aligned, bytes.subspan(aligned)));
  written_ += std::exchange(buffered_, 0);
  return absl::OkStatus();
}

absl::StatusOr<FileDigest> FileWriter::Finish() {
  RETURN_IF_ERROR(Flush());
  if (written_ != size_) {
    return InvalidArgument(Printable(file_.path()), " was given ", written_, " bytes, not ", size_);
  }
  RETURN_IF_ERROR(file_.Sync());
  RETURN_IF_ERROR(SyncDirectory(ParentOf(file_.path())));
  finished_ = true;
  return FileDigest{.bytes = size_, .checksum = checksum_.Hex()};
}

absl::StatusOr<std::string> ChecksumOf(File file) {
  ASSIGN_OR_RETURN(const std::uint64_t size, file.Size());
  file.ExpectFreshScan();
  std::vector<std::byte> buffer(std::min(size, kScanBytes));
  Checksum checksum;
  for (std::uint64_t offset = 0; offset < size; offset += buffer.size()) {
    buffer.resize(std::min(size - offset, kScanBytes));
    RETURN_IF_ERROR(file.ReadAt(offset, buffer));
    checksum.Add(buffer);
  }
  return checksum.Hex();
}

}  // namespace paramd
