#include "client/export.h"

#include <algorithm>
#include <map>
#include <memory>
#include <span>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "client/export_cast.h"
#include "client/export_folder.h"
#include "core/dtype.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::client {
namespace {

constexpr std::size_t kBatchBytes = 64 * kMiB;

// One name in the export, and where its values come from.
struct Entry {
  ExportedTensor output;
  const v1::ModelBuffer* buffer = nullptr;  // If this is null, the shards have the values.
  TensorData source;
  bool is_replaced = false;  // `source` has its values already.

  std::uint64_t read_bytes() const {
    return buffer != nullptr || is_replaced ? 0 : output.count() * SizeOf(source.dtype);
  }
  // Includes the padding that keeps the next entry's memory aligned.
  std::uint64_t batch_bytes() const { return (read_bytes() + 7) / 8 * 8; }
};

absl::Status AddTensor(const v1::JobSpec& spec, TensorId id, std::optional<v1::DType> chosen,
                       std::vector<Entry>& entries) {
  const v1::TensorSpec& tensor = TensorOf(spec, id);
  const v1::DType dtype = chosen && FloatTypeOf(tensor.dtype()) ? *chosen : tensor.dtype();
  // A float16 weight may have overflowed already, which only its master shows.
  const v1::Part part = dtype == tensor.dtype() && dtype != v1::F16 ? v1::WEIGHT : v1::MASTER;
  ASSIGN_OR_RETURN(const v1::DType source_dtype, PartDType(spec, id, part));
  std::vector<std::string> names = {tensor.name()};
  names.insert(names.end(), tensor.aliases().begin(), tensor.aliases().end());
  for (const std::string& name : names) {
    if (std::ranges::count(tensor.unexported_names(), name) != 0) continue;
    entries.push_back({.output = {{name, dtype, {tensor.shape().begin(), tensor.shape().end()}}},
                       .source = {.tensor = id, .part = part, .dtype = source_dtype}});
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Entry>> ListEntries(const v1::JobSpec& spec, const v1::JobState& state,
                                               std::optional<v1::DType> dtype) {
  std::vector<Entry> entries;
  for (TensorId id = 0; id < static_cast<TensorId>(spec.tensors_size()); ++id) {
    RETURN_IF_ERROR(AddTensor(spec, id, dtype, entries));
  }
  RETURN_IF_ERROR(ValidateBuffers(state.buffers()));
  for (const v1::ModelBuffer& buffer : state.buffers()) {
    const safetensors::Tensor header = {
        buffer.name(), buffer.dtype(), {buffer.shape().begin(), buffer.shape().end()}};
    entries.push_back({.output = {.header = header, .is_parameter = false}, .buffer = &buffer});
  }
  absl::flat_hash_set<std::string> names;
  for (const Entry& entry : entries) {
    if (!names.insert(entry.output.header.name).second) {
      return FailedPrecondition(Quoted(entry.output.header.name),
                                " names both a weight and a buffer");
    }
  }
  return entries;
}

// Streams entries from a held job into files, a batch at a time.
class WeightWriter {
 public:
  WeightWriter(Job& job, const ExportOptions& options, std::span<Entry> entries)
      : job_(job), options_(options), entries_(entries) {
    std::uint64_t largest = 0;
    std::uint64_t all = 0;
    for (const Entry& entry : entries) {
      total_bytes_ += entry.output.bytes();
      largest = std::max(largest, entry.batch_bytes());
      all += entry.batch_bytes();
    }
    const auto memory = std::make_shared<std::vector<std::byte>>(
        std::max(largest, std::min<std::uint64_t>(all, kBatchBytes)));
    memory_ = {.view = View::OfHost(std::span(*memory)), .owner = memory};
  }

  std::uint64_t total_bytes() const { return total_bytes_; }

  absl::Status AppendAll(std::span<std::size_t> positions, FileWriter& writer) {
    const auto bytes_of = [&](std::size_t position) { return entries_[position].batch_bytes(); };
    for (const std::span<std::size_t> batch : SplitBySize(positions, bytes_of, kBatchBytes)) {
      RETURN_IF_ERROR(Read(batch));
      for (const std::size_t position : batch) RETURN_IF_ERROR(Append(entries_[position], writer));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Read(std::span<const std::size_t> batch) {
    std::vector<TensorData> into;
    std::size_t offset = 0;
    for (const std::size_t position : batch) {
      Entry& entry = entries_[position];
      if (entry.is_replaced) continue;
      entry.source.memory = memory_.Slice(offset, entry.read_bytes());
      offset += entry.batch_bytes();
      if (entry.read_bytes() != 0) into.push_back(entry.source);
    }
    return into.empty() ? absl::OkStatus() : job_.Read(into);
  }

  absl::Status Append(const Entry& entry, FileWriter& writer) {
    RETURN_IF_ERROR(entry.buffer != nullptr
                        ? writer.Append(std::as_bytes(std::span(entry.buffer->data())))
                        : AppendAs(entry.output.header.name, entry.source.memory.view.HostBytes(),
                                   entry.source.dtype, entry.output.header.dtype, writer));
    done_bytes_ += entry.output.bytes();
    if (options_.progress) options_.progress(done_bytes_, total_bytes_);
    return options_.interrupt ? options_.interrupt() : absl::OkStatus();
  }

  Job& job_;
  const ExportOptions& options_;
  std::span<Entry> entries_;
  Buffer memory_;
  std::uint64_t done_bytes_ = 0;
  std::uint64_t total_bytes_ = 0;
};

// The caller must hold the job, so that no step changes the weights meanwhile.
absl::Status StageWeights(Job& job, const ExportOptions& options, ExportFolder& folder,
                          ExportResult& result) {
  const std::uint64_t revision = job.revision();
  ASSIGN_OR_RETURN(const v1::JobState state, job.ReadState());
  ASSIGN_OR_RETURN(std::vector<Entry> entries, ListEntries(job.spec(), state, options.dtype));
  std::vector<ExportedTensor> tensors;
  tensors.reserve(entries.size());
  for (Entry& entry : entries) {
    tensors.push_back(entry.output);
    const auto found =
        std::ranges::find(options.replacements, entry.source.tensor, &TensorData::tensor);
    entry.is_replaced = entry.buffer == nullptr && found != options.replacements.end();
    if (entry.is_replaced) entry.source = *found;
  }
  WeightWriter writer(job, options, entries);
  RETURN_IF_ERROR(folder.StageWeights(tensors, options.max_file_bytes,
                                      [&](std::span<std::size_t> positions, FileWriter& file) {
                                        return writer.AppendAll(positions, file);
                                      }));
  // A hold cannot keep a job from going back to its last snapshot when a shard is lost.
  if (job.revision() != revision || job.step() != state.step()) {
    return Aborted("job ", Quoted(job.name()), " changed during the export; export it again");
  }
  result.step = state.step();
  result.bytes = writer.total_bytes();
  return absl::OkStatus();
}

absl::Status StageTextFiles(const v1::JobSpec& spec, std::optional<v1::DType> dtype,
                            ExportFolder& folder) {
  // The names come from the server, and are about to become paths.
  RETURN_IF_ERROR(ValidateSpec(spec));
  const std::map<std::string, std::string> sorted(spec.export_files().begin(),
                                                  spec.export_files().end());
  for (const auto& [name, text] : sorted) {
    const bool retype = dtype && name == "config.json";
    RETURN_IF_ERROR(folder.StageText(name, retype ? WithDType(text, *dtype) : text));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ExportResult> Export(Job& job, const std::filesystem::path& directory,
                                    const ExportOptions& options) {
  if (options.dtype && !FloatTypeOf(*options.dtype)) {
    return InvalidArgument("an export's dtype is float32, bfloat16 or float16, not ",
                           DTypeName(*options.dtype));
  }
  if (options.max_file_bytes == 0) return InvalidArgument("the largest file size must not be 0");
  ASSIGN_OR_RETURN(const std::unique_ptr<ExportFolder> folder, ExportFolder::Open(directory));
  RETURN_IF_ERROR(StageTextFiles(job.spec(), options.dtype, *folder));
  ExportResult result;
  RETURN_IF_ERROR(job.WhileHeld([&] { return StageWeights(job, options, *folder, result); }));
  ASSIGN_OR_RETURN(result.files, folder->Publish());
  return result;
}

}  // namespace paramd::client
