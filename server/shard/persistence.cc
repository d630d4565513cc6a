#include "server/shard/persistence.h"

#include <vector>

#include "absl/cleanup/cleanup.h"
#include "core/job_files.h"
#include "core/snapshot/pieces.h"
#include "core/status.h"
#include "server/snapshot/ownership.h"

namespace paramd::server {
namespace {

using Arrays = std::vector<snapshot::PieceMemory>;

constexpr std::uint64_t kReportEveryBytes = 16 * kMiB;

snapshot::PieceMemory ArrayOf(const JobMemory& memory, std::size_t piece, v1::Part part) {
  const v1::TensorSpec& tensor = memory.TensorAt(piece);
  return {tensor.name(),
          part,
          memory.DTypeOf(piece, part),
          memory.pieces()[piece].offset,
          memory.Array(memory.Whole(piece), part),
          /*frozen=*/!tensor.trainable()};
}

// Appends the arrays of the trainable or of the frozen pieces. Gradient sums are never saved, and
// a 16-bit weight follows from its master.
void ListArrays(const JobMemory& memory, bool trainable, bool with_moments, Arrays& arrays) {
  for (std::size_t piece = 0; piece < memory.pieces().size(); ++piece) {
    if (memory.TensorAt(piece).trainable() != trainable) continue;
    for (const v1::Part part : memory.SavedParts(piece)) {
      if (with_moments || part == v1::MASTER) arrays.push_back(ArrayOf(memory, piece, part));
    }
  }
}

void ListStates(const JobMemory& memory, const std::vector<Drafts::Array>& states, Arrays& arrays) {
  for (const auto& [piece, bytes, share] : states) {
    arrays.push_back({memory.TensorAt(piece).name(), v1::STATE, v1::U8,
                      share.value_or(StateShare()).offset, bytes.view});
  }
}

std::uint64_t BytesOf(const Arrays& arrays) {
  std::uint64_t bytes = 0;
  for (const snapshot::PieceMemory& array : arrays) bytes += array.memory.size();
  return bytes;
}

Meter NewMeter(const DiskAccess& disk, std::uint64_t command_id, std::uint64_t total_bytes) {
  v1::ShardMessage::Progress progress;
  progress.set_command_id(command_id);
  progress.set_total_bytes(total_bytes);
  // The total is reported at once, since the disk may never answer.
  if (disk.report) disk.report(progress).IgnoreError();
  return [report = disk.report, progress, due = kReportEveryBytes](std::uint64_t bytes) mutable {
    progress.set_done_bytes(progress.done_bytes() + bytes);
    if (!report || progress.done_bytes() < due) return absl::OkStatus();
    due = progress.done_bytes() + kReportEveryBytes;
    return report(progress);
  };
}

// Writes one snapshot's files on this shard.
struct Saver {
  absl::Status operator()(v1::ShardMessage::Answer& answer) {
    // The capture must end before the answer is sent, since the next Save may follow at once.
    const absl::Cleanup release = [&] {
      std::exchange(capture, nullptr)->End(absl::CancelledError("the snapshot is over"));
    };
    if (!owner_file.empty()) RETURN_IF_ERROR(snapshot::CheckOwnerFile(root, owner_file));
    RETURN_IF_ERROR(WriteFile(trainable_content, 0, trainable_count, answer));
    return WriteFile(v1::SnapshotFile::FROZEN, trainable_count, arrays.size(), answer);
  }

  absl::Status WriteFile(v1::SnapshotFile::Content content, std::size_t begin, std::size_t end,
                         v1::ShardMessage::Answer& answer) const {
    if (begin == end) return absl::OkStatus();
    const auto read = [&](std::size_t index, std::uint64_t offset, std::span<std::byte> into) {
      RETURN_IF_ERROR(capture->Read(begin + index, offset, into));
      return meter(into.size());
    };
    ASSIGN_OR_RETURN(*answer.add_files(),
                     snapshot::SavePieces(root, job, content,
                                          std::span(arrays).subspan(begin, end - begin), read));
    return absl::OkStatus();
  }

  std::filesystem::path root;
  std::string owner_file;
  std::string job;
  Arrays arrays;  // The trainable arrays come first.
  std::size_t trainable_count = 0;
  v1::SnapshotFile::Content trainable_content{};
  std::shared_ptr<Capture> capture;
  Meter meter;
};

}  // namespace

absl::StatusOr<Remainder> BeginSave(JobShard& job, const v1::Command& command,
                                    const DiskAccess& disk, std::shared_ptr<Budget> budget) {
  const v1::Command::Save& save = command.save();
  const bool with_moments = !save.weights_only() && !job.moments_are_zero();
  const auto saver = std::make_shared<Saver>(
      Saver{.root = disk.snapshot_dir, .owner_file = save.owner_file(), .job = save.job()});
  const auto owners = std::make_shared<std::pair<Owner, std::vector<Drafts::Array>>>(
      job.memory().owner(), job.States());
  if (!save.frozen_only()) {
    ListArrays(job.memory(), /*trainable=*/true, with_moments, saver->arrays);
    if (with_moments) ListStates(job.memory(), owners->second, saver->arrays);
  }
  saver->trainable_count = saver->arrays.size();
  saver->trainable_content = with_moments ? v1::SnapshotFile::TRAINABLE : v1::SnapshotFile::MASTERS;
  if (save.frozen()) ListArrays(job.memory(), /*trainable=*/false, with_moments, saver->arrays);
  saver->meter = NewMeter(disk, command.id(), BytesOf(saver->arrays));

  std::vector<View> views;
  views.reserve(saver->arrays.size());
  for (const snapshot::PieceMemory& array : saver->arrays) views.push_back(array.memory);
  saver->capture = std::make_shared<Capture>(job.device(), owners, std::move(views),
                                             saver->trainable_count, std::move(budget));
  RETURN_IF_ERROR(job.BeginSave(command.id(), saver->capture));
  return [saver](v1::ShardMessage::Answer& answer) { return (*saver)(answer); };
}

absl::Status VerifyShare(const v1::Command& command, const DiskAccess& disk, std::uint32_t shard) {
  const v1::Command::Verify& verify = command.verify();
  std::vector<const v1::SnapshotFile*> share;
  std::uint64_t bytes = 0;
  for (std::size_t i = shard; std::cmp_less(i, verify.files_size()); i += verify.shard_count()) {
    bytes += share.emplace_back(&verify.files(static_cast<int>(i)))->bytes();
  }
  const Meter meter = NewMeter(disk, command.id(), bytes);
  for (const v1::SnapshotFile* file : share) {
    RETURN_IF_ERROR(snapshot::VerifyFile(disk.snapshot_dir, verify.job(), *file, meter));
  }
  return absl::OkStatus();
}

absl::Status Load(JobShard& job, const v1::Command& command, const DiskAccess& disk) {
  const v1::Command::Load& load = command.load();
  RETURN_IF_ERROR(job.Quiesce());
  const JobMemory& memory = job.memory();
  const v1::JobSpec& saved = load.has_saved_spec() ? load.saved_spec() : memory.spec();
  const int saved_count = ModelTensorCount(saved);
  Arrays arrays;
  std::vector<View> unsaved;
  std::vector<std::size_t> thawed;
  for (std::size_t piece = 0; piece < memory.pieces().size(); ++piece) {
    const TensorId tensor = memory.pieces()[piece].tensor;
    const bool was_in_model = std::cmp_less(tensor, saved_count);
    const bool is_saved = was_in_model || IsFileTensor(memory.TensorAt(piece));
    const bool was_trained = was_in_model && TensorOf(saved, tensor).trainable();
    for (const v1::Part part : memory.SavedParts(piece).subspan(1)) {
      if (load.weights_only()) break;
      if (was_trained) arrays.push_back(ArrayOf(memory, piece, part));
      if (!was_trained) unsaved.push_back(memory.Array(memory.Whole(piece), part));
    }
    if (!is_saved) continue;
    // A frozen tensor was saved in its own dtype.
    snapshot::PieceMemory& values =
        arrays.emplace_back(ArrayOf(memory, piece, was_trained ? v1::MASTER : v1::WEIGHT));
    values.part = v1::MASTER;
    values.frozen = !was_trained;
    if (!was_trained && memory.HasSeparateMaster(piece)) thawed.push_back(piece);
  }
  std::vector<Drafts::Array> states;
  if (!load.weights_only()) {
    ASSIGN_OR_RETURN(states, job.ResizeStates(load.state_bytes()));
    ListStates(memory, states, arrays);
  }
  RETURN_IF_ERROR(snapshot::LoadPieces(disk.snapshot_dir, load.job(), load.files(), arrays,
                                       Stager(job.device().get()),
                                       NewMeter(disk, command.id(), BytesOf(arrays))));
  return job.FinishLoad(/*with_moments=*/!load.weights_only(), unsaved, thawed);
}

}  // namespace paramd::server
