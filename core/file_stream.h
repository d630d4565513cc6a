// Large files, written and checked from end to end.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <future>
#include <memory>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/checksum.h"
#include "core/storage.h"
#include "core/view.h"
#include "core/worker.h"

namespace paramd {

// A progress callback, which is told how many more bytes have moved. Returning an error ends the
// work.
using Meter = std::function<absl::Status(std::uint64_t bytes)>;

struct FileDigest {
  std::uint64_t bytes = 0;
  std::string checksum;
};

// Writes a new file of a known size. It fills one buffer while others wait for the storage.
// Unless Finish succeeds, the
// destructor removes the file.
class FileWriter {
 public:
  static absl::StatusOr<std::unique_ptr<FileWriter>> Create(const std::filesystem::path& path,
                                                            std::uint64_t bytes);

  FileWriter(const FileWriter&) = delete;
  FileWriter& operator=(const FileWriter&) = delete;

  // Copies `bytes` before it returns. After a failure, only destroy the writer.
  absl::Status Append(std::span<const std::byte> bytes);

  // Appends `bytes` bytes, which `produce` writes into consecutive ranges of the buffer. The writer
  // waits for the disk only between calls of `produce`.
  using Produce = absl::FunctionRef<absl::Status(std::uint64_t offset, std::span<std::byte> into)>;
  absl::Status Append(std::uint64_t bytes, Produce produce);

  // Makes the file and its name durable.
  absl::StatusOr<FileDigest> Finish();

 private:
  FileWriter(std::filesystem::path path, std::unique_ptr<Sink> sink, std::uint64_t bytes,
             Buffer buffer);

  struct Flushing {
    Buffer buffer;
    std::future<absl::Status> written;
  };

  absl::Status Flush();
  absl::StatusOr<Buffer> AwaitOldestFlush();

  std::filesystem::path path_;
  std::unique_ptr<Sink> sink_;
  std::uint64_t size_;
  Buffer buffer_;
  std::deque<Flushing> flushing_;  // Oldest first.
  std::size_t buffered_ = 0;
  std::uint64_t written_ = 0;  // Includes the bytes that are still being flushed.
  Checksum checksum_;
  // Flushes start them, so a small file needs no thread. They come last, since they use the rest.
  std::deque<Worker> flushers_;
};

// Reads all of the file anew, so that no cached copy hides damage. What it reads from a disk stays
// cached, so a load that follows need not read the disk again.
absl::StatusOr<std::string> ChecksumOf(Source& file, const Meter& meter = {});

}  // namespace paramd
