// Large files, written and checked from end to end.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "core/checksum.h"
#include "core/file.h"

namespace paramd {

// Memory that a File can transfer directly.
class DirectBuffer {
 public:
  // Large enough to keep a disk busy, but not much larger than a file of `file_bytes`.
  explicit DirectBuffer(std::uint64_t file_bytes);

  std::span<std::byte> bytes() const { return {memory_.get(), size_}; }

 private:
  struct Free {
    void operator()(std::byte* memory) const;
  };

  std::size_t size_;
  std::unique_ptr<std::byte, Free> memory_;
};

struct FileDigest {
  std::uint64_t bytes = 0;
  std::string checksum;
};

// Writes a new file of a known size. It bypasses the page cache, which is faster for data that must
// be synced. Unless Finish succeeds, the destructor removes the file.
class FileWriter {
 public:
  static absl::StatusOr<std::unique_ptr<FileWriter>> Create(const std::filesystem::path& path,
                                                            std::uint64_t bytes);

  FileWriter(const FileWriter&) = delete;
  FileWriter& operator=(const FileWriter&) = delete;
  ~FileWriter();

  // Copies `bytes` before it returns. After a failure, only destroy the writer.
  absl::Status Append(std::span<const std::byte> bytes);

  // Makes the file and its name durable.
  absl::StatusOr<FileDigest> Finish();

 private:
  FileWriter(File file, std::uint64_t bytes);

  absl::Status Flush();

  File file_;
  std::uint64_t size_;
  DirectBuffer buffer_;
  std::size_t buffered_ = 0;
  std::uint64_t written_ = 0;
  Checksum checksum_;
  bool finished_ = false;
};

// Reads all of the file from the disk, so that no cached copy hides damage. What it reads stays
// cached, so a load that follows need not read the disk again.
absl::StatusOr<std::string> ChecksumOf(File file);

}  // namespace paramd
