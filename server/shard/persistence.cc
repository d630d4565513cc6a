#include "server/shard/persistence.h"

#include <array>
#include <vector>

#include "core/status.h"
#include "server/snapshot/pieces.h"

namespace paramd::server {
namespace {

// Appends the arrays of the trainable or of the frozen pieces. Gradient sums are never saved, and
// a 16-bit weight follows from its master.
void ListArrays(const JobMemory& memory, bool trainable, bool with_moments,
                std::vector<snapshot::PieceMemory>& arrays) {
  constexpr std::array kParts = {v1::MASTER, v1::FIRST_MOMENT, v1::SECOND_MOMENT};
  const int moments = trainable && with_moments ? MomentCount(memory.spec().optimizer()) : 0;
  for (std::size_t piece = 0; piece < memory.pieces().size(); ++piece) {
    const v1::TensorSpec& tensor = memory.TensorAt(piece);
    if (tensor.trainable() != trainable) continue;
    for (const v1::Part part : std::span(kParts).first(1 + moments)) {
      arrays.push_back({tensor.name(), part, memory.DTypeOf(piece, part),
                        memory.pieces()[piece].offset, memory.Array(memory.Whole(piece), part)});
    }
  }
}

}  // namespace

absl::Status Save(JobShard& job, const std::filesystem::path& root, const v1::Command::Save& save,
                  google::protobuf::RepeatedPtrField<v1::SnapshotFile>& files) {
  RETURN_IF_ERROR(job.Quiesce());
  const JobMemory& memory = job.memory();
  for (const bool trainable : {true, false}) {
    std::vector<snapshot::PieceMemory> arrays;
    if (trainable || save.frozen()) ListArrays(memory, trainable, /*with_moments=*/true, arrays);
    if (arrays.empty()) continue;
    const auto content = trainable ? v1::SnapshotFile::TRAINABLE : v1::SnapshotFile::FROZEN;
    ASSIGN_OR_RETURN(*files.Add(), snapshot::SavePieces(root, save.job(), content, arrays,
                                                        Stager(&job.device())));
  }
  return absl::OkStatus();
}

absl::Status VerifyShare(const std::filesystem::path& root, const v1::Command::Verify& verify,
                         std::uint32_t shard) {
  for (std::size_t i = shard; std::cmp_less(i, verify.files_size()); i += verify.shard_count()) {
    RETURN_IF_ERROR(snapshot::VerifyFile(root, verify.job(), verify.files(static_cast<int>(i))));
  }
  return absl::OkStatus();
}

absl::Status Load(JobShard& job, const std::filesystem::path& root, const v1::Command::Load& load) {
  RETURN_IF_ERROR(job.Quiesce());
  const JobMemory& memory = job.memory();
  std::vector<snapshot::PieceMemory> arrays;
  for (const bool trainable : {true, false}) {
    ListArrays(memory, trainable, !load.weights_only(), arrays);
  }
  RETURN_IF_ERROR(
      snapshot::LoadPieces(root, load.job(), load.files(), arrays, Stager(&job.device())));
  return job.RefreshWeights();
}

}  // namespace paramd::server
