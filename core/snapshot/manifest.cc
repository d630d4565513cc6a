#include "core/snapshot/manifest.h"

#include <optional>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "core/file.h"
#include "core/snapshot/envelope.h"
#include "core/spec.h"
#include "core/status.h"
#include "core/text.h"
#include "google/protobuf/util/json_util.h"

namespace paramd::snapshot {
namespace {

constexpr std::size_t kMaxHeadBytes = 64 * kKiB;

absl::Status WithFileName(const std::filesystem::path& path, const absl::Status& status) {
  return {status.code(), absl::StrCat(Printable(path), " ", status.message())};
}

absl::Status ValidateState(const v1::JobSpec& spec, const v1::JobState& state) {
  if (!state.tensor_steps().empty() && state.tensor_steps_size() != spec.tensors_size()) {
    return InvalidArgument("it has step counts for ", state.tensor_steps_size(), " of ",
                           spec.tensors_size(), " tensors");
  }
  if (state.first_step() > state.step()) return InvalidArgument("it is before its first step");
  if (!state.groups().empty()) {
    v1::JobSpec at_last_step;  // The job may have gained groups since.
    at_last_step.set_optimizer(spec.optimizer());
    at_last_step.set_group_count(std::min<std::uint32_t>(
        spec.group_count(), spec.has_grown() ? state.groups_size() : spec.group_count()));
    RETURN_IF_ERROR(ValidateGroups(at_last_step, state.groups()));
  }
  v1::Draft stored;
  for (const std::uint64_t bytes : state.state_bytes()) {
    stored.set_state_bytes(bytes);
    RETURN_IF_ERROR(ValidateDraft(spec, stored));
    stored.set_tensor(stored.tensor() + 1);
  }
  if (std::cmp_greater(state.blank_tensors(), spec.tensors_size())) {
    return InvalidArgument("it has more blank tensors than tensors");
  }
  if (static_cast<std::uint32_t>(state.trainer_states_size()) > kMaxSlots) {
    return InvalidArgument("it has more than ", kMaxSlots, " trainer states");
  }
  for (const std::string& trainer_state : state.trainer_states()) {
    if (trainer_state.size() > kMaxTrainerStateBytes) {
      return InvalidArgument("a trainer state exceeds ", FormatBytes(kMaxTrainerStateBytes));
    }
  }
  if (state.after_step().size() > kMaxTrainerStateBytes) {
    return InvalidArgument("a trainer state exceeds ", FormatBytes(kMaxTrainerStateBytes));
  }
  if (!state.buffers().empty()) return InvalidArgument("it holds buffers outside their file");
  return absl::OkStatus();
}

absl::Status ValidateFiles(const v1::Manifest& manifest) {
  absl::flat_hash_set<std::string> names;
  int buffer_files = 0;
  for (const v1::SnapshotFile& file : manifest.files()) {
    if (!IsPoolFileName(file.name())) {
      return InvalidArgument(Quoted(file.name()), " is no snapshot file's name");
    }
    if (!names.insert(file.name()).second) return InvalidArgument("it repeats ", file.name());
    if (file.content() == v1::SnapshotFile::CONTENT_UNSPECIFIED ||
        !v1::SnapshotFile::Content_IsValid(file.content())) {
      return InvalidArgument("it does not say what ", file.name(), " holds");
    }
    if (file.content() == v1::SnapshotFile::BUFFERS && ++buffer_files > 1) {
      return InvalidArgument("it has two files of buffers");
    }
  }
  return absl::OkStatus();
}

absl::Status ValidateStoredPolicy(const v1::JobPolicy& policy) {
  const bool keeps_none = policy.has_keep_snapshots() && policy.keep_snapshots() == 0;
  const bool has_times = policy.snapshot_every_seconds() >= 0 && policy.slot_timeout_seconds() >= 0;
  return has_times && !keeps_none ? absl::OkStatus() : InvalidArgument("its policy is not valid");
}

absl::Status Validate(const v1::Manifest& manifest) {
  RETURN_IF_ERROR(ValidateName("job", manifest.job()));
  RETURN_IF_ERROR(ValidateName("snapshot", manifest.info().name()));
  RETURN_IF_ERROR(ValidateSpec(manifest.spec()));
  RETURN_IF_ERROR(ValidateState(manifest.spec(), manifest.state()));
  RETURN_IF_ERROR(ValidateStoredPolicy(manifest.policy()));
  return ValidateFiles(manifest);
}

}  // namespace

absl::StatusOr<std::string> EncodeManifest(const v1::Manifest& manifest) {
  RETURN_IF_ERROR(Annotate(Validate(manifest), "the manifest is not valid"));
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  std::string json;
  const auto printed = google::protobuf::util::MessageToJsonString(manifest, &json, options);
  if (!printed.ok()) return InvalidArgument("the manifest has no JSON form: ", printed.ToString());
  std::string text = WrapInEnvelope(json);
  if (text.size() > kMaxManifestBytes) {
    return ResourceExhausted("the manifest, with its trainer states, exceeds ",
                             FormatBytes(kMaxManifestBytes));
  }
  return text;
}

absl::StatusOr<v1::Manifest> DecodeManifest(const std::string& text) {
  ASSIGN_OR_RETURN(const std::string json, UnwrapEnvelope(text));
  v1::Manifest manifest;
  // Unknown fields are refused, since ignoring one could restore a different state than was saved.
  const auto parsed = google::protobuf::util::JsonStringToMessage(json, &manifest);
  if (!parsed.ok()) {
    return DataLoss("is no manifest that this version can read: ",
                    Quoted(std::string(parsed.message())));
  }
  if (const absl::Status status = Validate(manifest); !status.ok()) {
    return DataLoss("is damaged: ", status.message());
  }
  manifest.mutable_state()->mutable_tensor_steps()->Resize(manifest.spec().tensors_size(), 0);
  return manifest;
}

absl::StatusOr<ManifestFile> ReadManifestFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(std::string text, StorageOf(path).ReadFile(path, kMaxManifestBytes));
  absl::StatusOr<v1::Manifest> manifest = DecodeManifest(text);
  if (!manifest.ok()) return WithFileName(path, manifest.status());
  return ManifestFile{std::move(text), *std::move(manifest)};
}

absl::StatusOr<ManifestFile> ReadManifest(const JobPaths& paths, const std::string& job,
                                          const std::string& name) {
  ASSIGN_OR_RETURN(const std::filesystem::path path, paths.Manifest(name));
  absl::StatusOr<ManifestFile> file = ReadManifestFile(path);
  if (absl::IsNotFound(file.status())) {
    return NotFound("job ", Quoted(job), " has no snapshot ", Quoted(name), ": there is no ",
                    Printable(path));
  }
  if (file.ok() && (file->manifest.job() != job || file->manifest.info().name() != name)) {
    return DataLoss(Printable(path), " is misplaced: it describes snapshot ",
                    Quoted(file->manifest.info().name()), " of job ", Quoted(file->manifest.job()));
  }
  return file;
}

std::string EncodeHead(const std::string& snapshot) {
  return WrapInEnvelope(absl::StrCat("\"", EscapeName(snapshot), "\""));
}

absl::StatusOr<std::string> DecodeHead(const std::string& text) {
  if (text == kHeadOfDeletedJob)
    return DataLoss("is of a job whose deletion broke off; delete it again");
  ASSIGN_OR_RETURN(const std::string json, UnwrapEnvelope(text));
  if (json.size() > 2 && json.starts_with('"') && json.ends_with('"')) {
    const std::optional<std::string> name = UnescapeName(json.substr(1, json.size() - 2));
    if (name) return *name;
  }
  return DataLoss("is damaged: it names no snapshot");
}

absl::StatusOr<std::string> ReadHead(const JobPaths& paths) {
  const absl::StatusOr<std::string> text = paths.storage().ReadFile(paths.head(), kMaxHeadBytes);
  if (absl::IsNotFound(text.status())) return "";
  RETURN_IF_ERROR(text.status());
  absl::StatusOr<std::string> head = DecodeHead(*text);
  if (!head.ok()) return WithFileName(paths.head(), head.status());
  return head;
}

}  // namespace paramd::snapshot
