// A shard's side of snapshots: it saves its pieces to a file, and loads them from files that any
// number of shards wrote.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "core/file_stream.h"
#include "core/stager.h"
#include "paramd/v1/snapshot.pb.h"

namespace paramd::snapshot {

inline constexpr std::array kStoredParts = {v1::MASTER, v1::FIRST_MOMENT, v1::SECOND_MOMENT,
                                            v1::STATE};

// The elements of one part of one tensor, from `offset` on, that `memory` holds.
struct PieceMemory {
  std::string tensor;
  v1::Part part;  // One of kStoredParts.
  v1::DType dtype;
  std::uint64_t offset;
  View memory;
  bool frozen = false;  // Frozen pieces load only from FROZEN files, and other pieces never do.
};

// Copies a range of the bytes of `pieces[piece]`. Pieces of one dtype are read in order, front to
// back.
using PieceReader =
    std::function<absl::Status(std::size_t piece, std::uint64_t offset, std::span<std::byte> into)>;

// Writes a new file into `job`'s pool under the snapshot directory `root`. The file is durable on
// return, and a failure leaves nothing.
absl::StatusOr<v1::SnapshotFile> SavePieces(const std::filesystem::path& root,
                                            const std::string& job,
                                            v1::SnapshotFile::Content content,
                                            std::span<const PieceMemory> pieces,
                                            const PieceReader& read);

// Reads the whole file, and checks its size and checksum. Errors name the file.
absl::Status VerifyFile(const std::filesystem::path& root, const std::string& job,
                        const v1::SnapshotFile& file, const Meter& meter = {});

// Fills `pieces` from verified files. Touches no memory unless the files hold every element of
// every piece, in its dtype. Only DATA_LOSS means that some pieces may have been overwritten.
absl::Status LoadPieces(const std::filesystem::path& root, const std::string& job,
                        const google::protobuf::RepeatedPtrField<v1::SnapshotFile>& files,
                        std::span<const PieceMemory> pieces, Stager stager = Stager(),
                        const Meter& meter = {});

// Fills one piece of host memory.
using PieceLoader = std::function<absl::Status(const PieceMemory& piece, const Meter& meter)>;

// Reads the headers of verified files once, and returns a loader for single pieces of `tensors`.
absl::StatusOr<PieceLoader> IndexPieces(
    const std::filesystem::path& root, const std::string& job,
    const google::protobuf::RepeatedPtrField<v1::SnapshotFile>& files,
    std::span<const std::string> tensors);

}  // namespace paramd::snapshot
