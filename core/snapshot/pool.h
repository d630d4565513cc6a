// A job's pool: the immutable safetensors files that its snapshots are made of.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/safetensors.h"
#include "core/snapshot/layout.h"
#include "paramd/v1/snapshot.pb.h"

namespace paramd::snapshot {

// The name of an entry of a pool file: "<kind>/<number>/<name>".
struct EntryKey {
  std::string kind;
  std::uint64_t number = 0;
  std::string name;

  static std::optional<EntryKey> Parse(const std::string& text);
  std::string ToString() const;
};

struct PoolEntry {
  safetensors::Tensor tensor;
  std::uint64_t bytes = 0;
  // Copies the entry's bytes. It is called for consecutive ranges.
  std::function<absl::Status(std::uint64_t offset, std::span<std::byte> into)> read;
};

// Entries with the same element size are read in the order given. The file is durable on return,
// and a failure leaves nothing. It is private unless the pool already exists and is open to others,
// as a checkpoint's may be.
absl::StatusOr<v1::SnapshotFile> WritePoolFile(const JobPaths& paths,
                                               v1::SnapshotFile::Content content,
                                               std::vector<PoolEntry> entries);

// Fails with DATA_LOSS if the file is missing, or its size differs from what `file` says.
absl::StatusOr<std::unique_ptr<Source>> OpenPoolFile(const JobPaths& paths,
                                                     const v1::SnapshotFile& file);

// Like OpenPoolFile, but also reads the whole file and checks its checksum.
absl::Status VerifyPoolFile(const JobPaths& paths, const v1::SnapshotFile& file,
                            const Meter& meter = {});

// Checks only the checksum, for a caller that has read the bytes at `path` anyway.
absl::Status CompareChecksum(const std::filesystem::path& path, const std::string& found,
                             const v1::SnapshotFile& file);

// Puts a file into another pool. A hard link is as good as a copy, since no pool file is ever
// changed.
absl::Status LinkOrCopy(const JobPaths& from, const JobPaths& to, const v1::SnapshotFile& stored);

}  // namespace paramd::snapshot
