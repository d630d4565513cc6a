#include "core/file_stream.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "core/limits.h"
#include "core/mapping.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd {
namespace {

constexpr std::uint64_t kLargestTransfer = 8 * kMiB;
// With only one buffer in flight, the disk would idle whenever the filling thread waits for a core.
constexpr std::size_t kMostFlushing = 3;
// This much is still in the CPU's cache when it is hashed.
constexpr std::uint64_t kScanBytes = 256 * kKiB;
// Where writes cannot bypass the cache, regular syncs keep the last one short, and keep reported
// progress close to what is on the disk.
constexpr std::uint64_t kSyncEveryBytes = 16 * kLargestTransfer;

// The buffer should be in huge pages: the kernel pins each page of a direct write, and splits a
// write that has too many.
absl::StatusOr<Buffer> NewBuffer(std::uint64_t file_bytes) {
  const std::uint64_t whole_blocks = file_bytes - (file_bytes % File::kDirectAlignment);
  return MapPrivate(std::min(kLargestTransfer, whole_blocks + File::kDirectAlignment));
}

}  // namespace

absl::StatusOr<std::unique_ptr<FileWriter>> FileWriter::Create(const std::filesystem::path& path,
                                                               std::uint64_t bytes) {
  ASSIGN_OR_RETURN(Buffer buffer, NewBuffer(bytes));
  ASSIGN_OR_RETURN(File file, File::Create(path));
  std::unique_ptr<FileWriter> writer(new FileWriter(std::move(file), bytes, std::move(buffer)));
  RETURN_IF_ERROR(writer->file_.Reserve(bytes));
  writer->file_.BypassCache();
  return writer;
}

FileWriter::FileWriter(File file, std::uint64_t bytes, Buffer buffer)
    : file_(std::move(file)), size_(bytes), buffer_(std::move(buffer)) {}

FileWriter::~FileWriter() {
  flusher_.reset();
  if (!finished_) Remove(file_.path()).IgnoreError();
}

absl::Status FileWriter::Append(std::span<const std::byte> bytes) {
  return Append(bytes.size(), [&](std::uint64_t offset, std::span<std::byte> into) {
    std::memcpy(into.data(), &bytes[offset], into.size());
    return absl::OkStatus();
  });
}

absl::Status FileWriter::Append(std::uint64_t bytes, Produce produce) {
  for (std::uint64_t offset = 0; offset < bytes;) {
    const std::span<std::byte> room = buffer_.view.HostBytes().subspan(buffered_);
    const std::span<std::byte> run =
        room.first(std::min({room.size(), bytes - offset, kScanBytes}));
    RETURN_IF_ERROR(produce(offset, run));
    checksum_.Add(run);
    offset += run.size();
    buffered_ += run.size();
    if (run.size() == room.size()) RETURN_IF_ERROR(Flush());
  }
  return absl::OkStatus();
}

absl::Status FileWriter::Flush() {
  if (!flusher_) flusher_.emplace(Worker::OrInline());
  const auto write = std::make_shared<std::packaged_task<absl::Status()>>(std::bind_front(
      &FileWriter::WriteOut, this, written_, buffer_.view.HostBytes().first(buffered_)));
  flushing_.push_back({std::move(buffer_), write->get_future()});
  flusher_->Post([write] { (*write)(); });
  written_ += std::exchange(buffered_, 0);
  ASSIGN_OR_RETURN(buffer_,
                   flushing_.size() > kMostFlushing ? AwaitOldestFlush() : NewBuffer(size_));
  return absl::OkStatus();
}

absl::StatusOr<Buffer> FileWriter::AwaitOldestFlush() {
  Flushing oldest = std::move(flushing_.front());
  flushing_.pop_front();
  RETURN_IF_ERROR(oldest.written.get());
  return std::move(oldest.buffer);
}

absl::Status FileWriter::WriteOut(std::uint64_t offset, std::span<const std::byte> bytes) {
  if (!file_.bypasses_cache() && offset > 0 && offset % kSyncEveryBytes == 0) {
    RETURN_IF_ERROR(file_.Sync());
  }
  // An unaligned tail is written separately, because it cannot bypass the cache.
  const std::size_t aligned = bytes.size() - (bytes.size() % File::kDirectAlignment);
  RETURN_IF_ERROR(file_.WriteAt(offset, bytes.first(aligned)));
  return file_.WriteAt(offset + aligned, bytes.subspan(aligned));
}

absl::StatusOr<FileDigest> FileWriter::Finish() {
  while (!flushing_.empty()) RETURN_IF_ERROR(AwaitOldestFlush().status());
  RETURN_IF_ERROR(WriteOut(written_, buffer_.view.HostBytes().first(buffered_)));
  written_ += std::exchange(buffered_, 0);
  if (written_ != size_) {
    return InvalidArgument(Printable(file_.path()), " was given ", written_, " bytes, not ", size_);
  }
  RETURN_IF_ERROR(file_.Sync());
  RETURN_IF_ERROR(file_.Close());
  RETURN_IF_ERROR(SyncDirectory(ParentOf(file_.path())));
  finished_ = true;
  return FileDigest{.bytes = size_, .checksum = checksum_.Hex()};
}

absl::StatusOr<std::string> ChecksumOf(File file, const Meter& meter) {
  ASSIGN_OR_RETURN(const std::uint64_t size, file.Size());
  file.ExpectFreshScan();
  std::vector<std::byte> buffer(std::min(size, kScanBytes));
  Checksum checksum;
  for (std::uint64_t offset = 0; offset < size; offset += buffer.size()) {
    buffer.resize(std::min(size - offset, kScanBytes));
    RETURN_IF_ERROR(file.ReadAt(offset, buffer));
    checksum.Add(buffer);
    if (meter) RETURN_IF_ERROR(meter(buffer.size()));
  }
  return checksum.Hex();
}

}  // namespace paramd
