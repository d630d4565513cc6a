#include "core/snapshot/pieces.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "core/dtype.h"
#include "core/limits.h"
#include "core/snapshot/layout.h"
#include "core/snapshot/pool.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::snapshot {
namespace {

using Files = google::protobuf::RepeatedPtrField<v1::SnapshotFile>;

// Returns the part's name in entry keys, or null for a part that is never stored.
const char* KindOf(v1::Part part) {
  if (part == v1::MASTER) return "master";
  if (part == v1::STATE) return "state";
  if (part == v1::FIRST_MOMENT) return "first_moment";
  return part == v1::SECOND_MOMENT ? "second_moment" : nullptr;
}

std::string Describe(const PieceMemory& piece) {
  return absl::StrCat("the ", KindOf(piece.part), " of ", Quoted(piece.tensor));
}

std::uint64_t CountOf(const PieceMemory& piece) {
  return piece.memory.size() / SizeOf(piece.dtype);
}

absl::Status ValidatePiece(const PieceMemory& piece) {
  if (KindOf(piece.part) == nullptr) {
    return InvalidArgument("snapshots hold only the master, moments and state of ",
                           Quoted(piece.tensor));
  }
  if (SizeOf(piece.dtype) == 0 || piece.memory.size() % SizeOf(piece.dtype) != 0) {
    return InvalidArgument(Describe(piece), " is not whole elements of ", DTypeName(piece.dtype));
  }
  if (piece.offset > kMaxJobElements) {
    return InvalidArgument(Describe(piece), " has no element ", piece.offset);
  }
  return absl::OkStatus();
}

// Elements [begin, end) of one part of one tensor, and where they are stored.
struct Extent {
  std::uint64_t begin;
  std::uint64_t end;
  v1::DType dtype;
  int file;
  bool frozen;
  std::optional<std::uint64_t> file_offset;  // Absent for moments that are all zero.
};

// The key is a kind and a tensor's name. Each list is sorted, and free of overlaps.
using Extents = absl::flat_hash_map<std::pair<std::string, std::string>, std::vector<Extent>>;

struct Copy {
  std::optional<std::uint64_t> file_offset;
  View into;
};

// For each file, what to read from it.
using Plan = std::vector<std::vector<Copy>>;

// Adds the file's entries to `extents`, skipping those whose key it lacks.
absl::Status IndexFile(const JobPaths& paths, const Files& files, int index, Extents& extents) {
  ASSIGN_OR_RETURN(const auto file, OpenPoolFile(paths, files[index]));
  ASSIGN_OR_RETURN(const safetensors::Header header, safetensors::ReadHeader(*file));
  for (const safetensors::StoredTensor& stored : header.tensors) {
    const std::optional<EntryKey> key = EntryKey::Parse(stored.tensor.name);
    if (!key || key->number > kMaxJobElements) {
      return DataLoss(Printable(file->path()), " holds ", Quoted(stored.tensor.name),
                      ", which is no piece of a tensor");
    }
    if (stored.bytes == 0) continue;
    const auto add = [&](const std::string& kind, std::optional<std::uint64_t> file_offset) {
      const auto wanted = extents.find(std::pair(kind, key->name));
      if (wanted == extents.end()) return;
      wanted->second.push_back({.begin = key->number,
                                .end = key->number + (stored.bytes / SizeOf(stored.tensor.dtype)),
                                .dtype = stored.tensor.dtype,
                                .file = index,
                                .frozen = files[index].content() == v1::SnapshotFile::FROZEN,
                                .file_offset = file_offset});
    };
    add(key->kind, stored.offset);
    if (files[index].content() == v1::SnapshotFile::MASTERS) {
      for (const v1::Part part : {v1::FIRST_MOMENT, v1::SECOND_MOMENT}) {
        add(KindOf(part), std::nullopt);
      }
    }
  }
  return absl::OkStatus();
}

// `extents` has an empty list for each wanted key. Returns it with those lists filled.
absl::StatusOr<Extents> FindExtents(const JobPaths& paths, const Files& files, Extents extents) {
  for (int i = 0; i < files.size(); ++i) {
    if (files[i].content() == v1::SnapshotFile::BUFFERS) continue;
    RETURN_IF_ERROR(IndexFile(paths, files, i, extents));
  }
  for (auto& [key, list] : extents) {
    std::ranges::sort(list, {}, &Extent::begin);
    for (std::size_t i = 1; i < list.size(); ++i) {
      if (list[i].begin >= list[i - 1].end) continue;
      return DataLoss(files[list[i - 1].file].name(), " and ", files[list[i].file].name(),
                      " both hold element ", list[i].begin, " of the ", key.first, " of ",
                      Quoted(key.second));
    }
  }
  return extents;
}

absl::Status PlanPiece(const PieceMemory& piece, const std::vector<Extent>& extents, Plan& plan) {
  const std::size_t width = SizeOf(piece.dtype);
  const std::uint64_t end = piece.offset + CountOf(piece);
  // A piece in the wrong kind of file is refused. Later snapshots inherit the frozen files, and
  // would hold it twice or not at all.
  if (std::ranges::find(extents, !piece.frozen, &Extent::frozen) != extents.end()) {
    return FailedPrecondition(Describe(piece), " is in a file of ",
                              piece.frozen ? "trainable" : "frozen", " tensors, but is not one");
  }
  auto extent = std::ranges::upper_bound(extents, piece.offset, {}, &Extent::end);
  for (std::uint64_t next = piece.offset; next < end; ++extent) {
    if (extent == extents.end() || extent->begin > next) {
      return FailedPrecondition("the snapshot lacks element ", next, " of ", Describe(piece));
    }
    if (extent->dtype != piece.dtype) {
      return FailedPrecondition(Describe(piece), " is ", DTypeName(extent->dtype),
                                " in the snapshot, not ", DTypeName(piece.dtype));
    }
    const std::uint64_t count = std::min(end, extent->end) - next;
    Copy copy{.file_offset = extent->file_offset,
              .into = piece.memory.Slice((next - piece.offset) * width, count * width)};
    if (copy.file_offset) *copy.file_offset += (next - extent->begin) * width;
    plan[static_cast<std::size_t>(extent->file)].push_back(copy);
    next += count;
  }
  return absl::OkStatus();
}

absl::StatusOr<Plan> PlanLoad(const JobPaths& paths, const Files& files,
                              std::span<const PieceMemory> pieces) {
  Extents wanted;
  for (const PieceMemory& piece : pieces) wanted.try_emplace({KindOf(piece.part), piece.tensor});
  ASSIGN_OR_RETURN(const Extents extents, FindExtents(paths, files, std::move(wanted)));
  Plan plan(static_cast<std::size_t>(files.size()));
  for (const PieceMemory& piece : pieces) {
    RETURN_IF_ERROR(PlanPiece(piece, extents.at({KindOf(piece.part), piece.tensor}), plan));
  }
  return plan;
}

absl::Status ReadCopies(const JobPaths& paths, const v1::SnapshotFile& stored,
                        std::vector<Copy> copies, Stager& stager, const Meter& meter) {
  if (copies.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto file, OpenPoolFile(paths, stored));
  std::ranges::sort(copies, {}, &Copy::file_offset);
  for (const Copy& copy : copies) {
    for (std::size_t done = 0; done < copy.into.size(); done += Stager::kBytes) {
      const View run = copy.into.Slice(done, std::min(Stager::kBytes, copy.into.size() - done));
      RETURN_IF_ERROR(stager.Write(run, [&](std::uint64_t offset, std::span<std::byte> part) {
        if (copy.file_offset) return file->ReadAt(*copy.file_offset + done + offset, part);
        std::memset(part.data(), 0, part.size());
        return absl::OkStatus();
      }));
      if (meter) RETURN_IF_ERROR(meter(run.size()));
    }
  }
  return absl::OkStatus();
}

absl::Status ReadPlan(const JobPaths& paths, const Files& files, Plan plan, Stager stager,
                      const Meter& meter) {
  for (int i = 0; i < files.size(); ++i) {
    const absl::Status status =
        ReadCopies(paths, files[i], std::move(plan[static_cast<std::size_t>(i)]), stager, meter);
    if (!status.ok()) return DataLoss(status.message());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::SnapshotFile> SavePieces(const std::filesystem::path& root,
                                            const std::string& job,
                                            v1::SnapshotFile::Content content,
                                            std::span<const PieceMemory> pieces,
                                            const PieceReader& read) {
  if (content == v1::SnapshotFile::CONTENT_UNSPECIFIED || content == v1::SnapshotFile::BUFFERS) {
    return InvalidArgument("a shard's file holds trainable or frozen pieces");
  }
  ASSIGN_OR_RETURN(const JobPaths paths, JobPaths::Of(root, job));
  std::vector<PoolEntry> entries;
  for (std::size_t index = 0; index < pieces.size(); ++index) {
    const PieceMemory& piece = pieces[index];
    RETURN_IF_ERROR(ValidatePiece(piece));
    if (CountOf(piece) == 0) continue;
    const EntryKey key{.kind = KindOf(piece.part), .number = piece.offset, .name = piece.tensor};
    entries.push_back({.tensor = {.name = key.ToString(),
                                  .dtype = piece.dtype,
                                  .shape = {static_cast<std::int64_t>(CountOf(piece))}},
                       .bytes = piece.memory.size(),
                       .read = std::bind_front(std::cref(read), index)});
  }
  return WritePoolFile(paths, content, std::move(entries));
}

absl::Status VerifyFile(const std::filesystem::path& root, const std::string& job,
                        const v1::SnapshotFile& file, const Meter& meter) {
  ASSIGN_OR_RETURN(const JobPaths paths, JobPaths::Of(root, job));
  return VerifyPoolFile(paths, file, meter);
}

absl::Status LoadPieces(const std::filesystem::path& root, const std::string& job,
                        const Files& files, std::span<const PieceMemory> pieces, Stager stager,
                        const Meter& meter) {
  ASSIGN_OR_RETURN(const JobPaths paths, JobPaths::Of(root, job));
  for (const PieceMemory& piece : pieces) RETURN_IF_ERROR(ValidatePiece(piece));
  absl::StatusOr<Plan> plan = PlanLoad(paths, files, pieces);
  // Every error so far becomes FAILED_PRECONDITION, which tells the caller that its memory is
  // intact.
  if (!plan.ok()) return FailedPrecondition(plan.status().message());
  return ReadPlan(paths, files, *std::move(plan), std::move(stager), meter);
}

absl::StatusOr<PieceLoader> IndexPieces(const std::filesystem::path& root, const std::string& job,
                                        const Files& files, std::span<const std::string> tensors) {
  ASSIGN_OR_RETURN(const JobPaths paths, JobPaths::Of(root, job));
  Extents wanted;
  for (const std::string& tensor : tensors) {
    for (const v1::Part part : kStoredParts) {
      wanted.try_emplace({KindOf(part), tensor});
    }
  }
  ASSIGN_OR_RETURN(Extents extents, FindExtents(paths, files, std::move(wanted)));
  return PieceLoader(
      [paths, files, extents = std::move(extents)](const PieceMemory& piece, const Meter& meter) {
        RETURN_IF_ERROR(ValidatePiece(piece));
        const auto found =
            extents.find(std::pair<std::string, std::string>(KindOf(piece.part), piece.tensor));
        if (found == extents.end())
          return InvalidArgument(Quoted(piece.tensor), " was not indexed");
        Plan plan(static_cast<std::size_t>(files.size()));
        RETURN_IF_ERROR(PlanPiece(piece, found->second, plan));
        return ReadPlan(paths, files, std::move(plan), Stager(), meter);
      });
}

}  // namespace paramd::snapshot
