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

// This much is still in the CPU's cache when it is hashed.
constexpr std::uint64_t kScanBytes = 256 * kKiB;

// The buffer should be in huge pages: the kernel pins each page of a direct write, and splits a
// write that has too many.
absl::StatusOr<Buffer> NewBuffer(const Sink& sink, std::uint64_t file_bytes) {
  const std::uint64_t whole_blocks = file_bytes - (file_bytes % File::kDirectAlignment);
  return MapPrivate(std::min(sink.pace().part_bytes, whole_blocks + File::kDirectAlignment));
}

}  // namespace

absl::StatusOr<std::unique_ptr<FileWriter>> FileWriter::Create(const std::filesystem::path& path,
                                                               std::uint64_t bytes) {
  ASSIGN_OR_RETURN(std::unique_ptr<Sink> sink, StorageOf(path).Create(path, bytes));
  ASSIGN_OR_RETURN(Buffer buffer, NewBuffer(*sink, bytes));
  return std::unique_ptr<FileWriter>(
      new FileWriter(path, std::move(sink), bytes, std::move(buffer)));
}

FileWriter::FileWriter(std::filesystem::path path, std::unique_ptr<Sink> sink, std::uint64_t bytes,
                       Buffer buffer)
    : path_(std::move(path)), sink_(std::move(sink)), size_(bytes), buffer_(std::move(buffer)) {}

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
  const Sink::Pace pace = sink_->pace();
  if (flushers_.size() < pace.threads) flushers_.emplace_back(Worker::OrInline());
  const auto write = std::make_shared<std::packaged_task<absl::Status()>>(std::bind_front(
      &Sink::WritePart, sink_.get(), written_, buffer_.view.HostBytes().first(buffered_)));
  flushing_.push_back({std::move(buffer_), write->get_future()});
  flushers_[(written_ / pace.part_bytes) % pace.threads].Post([write] { (*write)(); });
  written_ += std::exchange(buffered_, 0);
  ASSIGN_OR_RETURN(buffer_, flushing_.size() > pace.queued_parts ? AwaitOldestFlush()
                                                                 : NewBuffer(*sink_, size_));
  return absl::OkStatus();
}

absl::StatusOr<Buffer> FileWriter::AwaitOldestFlush() {
  Flushing oldest = std::move(flushing_.front());
  flushing_.pop_front();
  RETURN_IF_ERROR(oldest.written.get());
  return std::move(oldest.buffer);
}

absl::StatusOr<FileDigest> FileWriter::Finish() {
  while (!flushing_.empty()) RETURN_IF_ERROR(AwaitOldestFlush().status());
  if (written_ + buffered_ != size_) {
    return InvalidArgument(Printable(path_), " was given ", written_ + buffered_, " bytes, not ",
                           size_);
  }
  RETURN_IF_ERROR(sink_->Finish(buffer_.view.HostBytes().first(buffered_)));
  return FileDigest{.bytes = size_, .checksum = checksum_.Hex()};
}

absl::StatusOr<std::string> ChecksumOf(Source& file, const Meter& meter) {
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
