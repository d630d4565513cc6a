#include "client/download.h"

#include <algorithm>
#include <chrono>
#include <system_error>
#include <vector>

#include "core/dtype.h"
#include "core/snapshot/buffers.h"
#include "core/snapshot/manifest.h"
#include "core/snapshot/portable.h"
#include "core/status.h"

namespace paramd::client {
namespace {

// Saves the masters, moments and states of the trained tensors, or the weights of the frozen ones.
absl::StatusOr<v1::SnapshotFile> DownloadPieces(Job& job, const v1::JobState& state,
                                                const std::filesystem::path& root,
                                                v1::SnapshotFile::Content content) {
  const v1::JobSpec& spec = job.spec();
  std::vector<snapshot::PieceMemory> pieces;
  std::vector<TensorId> owners;  // The tensor of each piece.
  for (TensorId id = 0; id < static_cast<TensorId>(spec.tensors_size()); ++id) {
    const v1::TensorSpec& tensor = TensorOf(spec, id);
    if (tensor.trainable() != (content == v1::SnapshotFile::TRAINABLE)) continue;
    for (const v1::Part part : snapshot::kStoredParts) {
      const absl::StatusOr<v1::DType> dtype = PartDType(spec, id, part);
      if (!dtype.ok()) continue;  // The optimizer has no such part.
      const std::uint64_t count =
          IsState(part) ? StateBytesOf(state.state_bytes(), id) : ElementCount(tensor);
      const View size_only(DeviceId{}, nullptr, count * SizeOf(*dtype));
      pieces.push_back({tensor.name(), part, *dtype, 0, size_only, !tensor.trainable()});
      owners.push_back(id);
    }
  }
  const auto values = std::make_shared<std::vector<std::byte>>();
  std::optional<std::size_t> at_hand;
  const auto read = [&](std::size_t index, std::uint64_t offset,
                        std::span<std::byte> into) -> absl::Status {
    if (std::exchange(at_hand, index) != index) {
      const snapshot::PieceMemory& piece = pieces[index];
      values->resize(piece.memory.size());
      const Buffer memory{.view = View::OfHost(std::span(*values)), .owner = values};
      RETURN_IF_ERROR(job.Read({{owners[index], piece.part, piece.dtype, memory}}));
    }
    std::ranges::copy(std::span(*values).subspan(offset, into.size()), into.begin());
    return absl::OkStatus();
  };
  return snapshot::SavePieces(root, job.name(), content, pieces, read);
}

absl::StatusOr<v1::SnapshotFile> LinkFrozenFile(const std::string& job,
                                                const std::filesystem::path& earlier,
                                                const snapshot::JobPaths& to) {
  ASSIGN_OR_RETURN(const snapshot::PortableReader reader, snapshot::PortableReader::Open(earlier));
  ASSIGN_OR_RETURN(const snapshot::JobPaths from, snapshot::JobPaths::Of(earlier, job));
  for (const v1::SnapshotFile& file : reader.manifest().files()) {
    if (file.content() != v1::SnapshotFile::FROZEN) continue;
    // The file is verified first, so that damage cannot spread to every later checkpoint.
    RETURN_IF_ERROR(snapshot::VerifyFile(earlier, job, file));
    std::error_code error;
    std::filesystem::create_hard_link(from.pool() / file.name(), to.pool() / file.name(), error);
    if (!error) return file;
  }
  return NotFound("no file of frozen weights can be linked");
}

// Fills the pool under `root`. The caller must hold the job.
absl::Status DownloadFiles(Job& job, const std::filesystem::path& root,
                           const std::optional<std::filesystem::path>& same_frozen,
                           v1::Manifest& manifest) {
  ASSIGN_OR_RETURN(const snapshot::JobPaths paths, snapshot::JobPaths::Of(root, job.name()));
  ASSIGN_OR_RETURN(*manifest.mutable_state(), job.ReadState());
  ASSIGN_OR_RETURN(*manifest.add_files(),
                   DownloadPieces(job, manifest.state(), root, v1::SnapshotFile::TRAINABLE));
  if (!std::ranges::all_of(job.spec().tensors(), &v1::TensorSpec::trainable)) {
    absl::StatusOr<v1::SnapshotFile> frozen;
    if (same_frozen) frozen = LinkFrozenFile(job.name(), *same_frozen, paths);
    if (!frozen.ok())
      frozen = DownloadPieces(job, manifest.state(), root, v1::SnapshotFile::FROZEN);
    ASSIGN_OR_RETURN(*manifest.add_files(), frozen);
  }
  if (const ModelBuffers& buffers = manifest.state().buffers(); !buffers.empty()) {
    ASSIGN_OR_RETURN(*manifest.add_files(), snapshot::SaveBuffers(paths, buffers));
    manifest.mutable_state()->clear_buffers();
  }
  // A manifest has step counts for the job's files too.
  manifest.mutable_state()->mutable_tensor_steps()->Resize(job.spec().tensors_size(), 0);
  return absl::OkStatus();
}

}  // namespace

absl::Status Download(Job& job, const std::string& name, const std::filesystem::path& into,
                      const std::optional<std::filesystem::path>& same_frozen) {
  const auto fill = [&](const std::filesystem::path& root) -> absl::StatusOr<std::string> {
    v1::Manifest manifest;
    manifest.set_job(job.name());
    *manifest.mutable_spec() = job.spec();
    RETURN_IF_ERROR(job.WhileHeld([&] { return DownloadFiles(job, root, same_frozen, manifest); }));
    const auto now = std::chrono::system_clock::now().time_since_epoch();
    v1::SnapshotInfo& info = *manifest.mutable_info();
    info.set_name(name);
    info.set_step(manifest.state().step());
    info.set_created_unix_ms(std::chrono::floor<std::chrono::milliseconds>(now).count());
    for (const v1::SnapshotFile& file : manifest.files()) {
      info.set_bytes(info.bytes() + file.bytes());
    }
    return snapshot::EncodeManifest(manifest);
  };
  return snapshot::WritePortable(job.name(), into, fill);
}

}  // namespace paramd::client
