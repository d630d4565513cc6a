#include "client/export.h"

#include <algorithm>
#include <memory>
#include <span>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "client/export_cast.h"
#include "client/export_folder.h"
#include "client/export_plan.h"
#include "client/export_source.h"
#include "core/dtype.h"
#include "core/job_files.h"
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

absl::Status AddTensor(const v1::JobSpec& spec, TensorId id, const ExportPlan& plan,
                       std::optional<v1::DType> chosen, bool has_weights,
                       std::vector<Entry>& entries) {
  const v1::TensorSpec& tensor = TensorOf(spec, id);
  const v1::DType dtype = chosen && FloatTypeOf(tensor.dtype()) ? *chosen : tensor.dtype();
  // A float16 weight may have overflowed already, which only its master shows.
  const v1::Part part =
      has_weights && dtype == tensor.dtype() && dtype != v1::F16 ? v1::WEIGHT : v1::MASTER;
  ASSIGN_OR_RETURN(const v1::DType source_dtype, PartDType(spec, id, part));
  std::vector<std::string> names = {tensor.name()};
  names.insert(names.end(), tensor.aliases().begin(), tensor.aliases().end());
  for (const std::string& name : names) {
    const std::optional<std::string> exported = plan.NameFor(name);
    if (!exported || std::ranges::count(tensor.unexported_names(), name) != 0) continue;
    entries.push_back(
        {.output = {{*exported, dtype, {tensor.shape().begin(), tensor.shape().end()}}},
         .source = {.tensor = id, .part = part, .dtype = source_dtype}});
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Entry>> ListEntries(const v1::JobSpec& spec, const v1::JobState& state,
                                               const ExportPlan& plan,
                                               std::optional<v1::DType> dtype, bool has_weights) {
  if (state.blank_tensors() > 0) {
    return FailedPrecondition("the job has just grown, and its new tensors have no values yet");
  }
  std::vector<Entry> entries;
  for (TensorId id = 0, count = ModelTensorCount(spec); id < count; ++id) {
    RETURN_IF_ERROR(AddTensor(spec, id, plan, dtype, has_weights, entries));
  }
  RETURN_IF_ERROR(ValidateBuffers(state.buffers()));
  for (const v1::ModelBuffer& buffer : state.buffers()) {
    const std::optional<std::string> exported = plan.NameFor(buffer.name());
    if (!exported) continue;
    const safetensors::Tensor header = {
        *exported, buffer.dtype(), {buffer.shape().begin(), buffer.shape().end()}};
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

// Streams entries from their source into files, a batch at a time.
class WeightWriter {
 public:
  WeightWriter(ExportSource& source, const ExportOptions& options, std::span<Entry> entries)
      : source_(source), options_(options), entries_(entries) {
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
    return into.empty() ? absl::OkStatus() : source_.Read(into);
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

  ExportSource& source_;
  const ExportOptions& options_;
  std::span<Entry> entries_;
  Buffer memory_;
  std::uint64_t done_bytes_ = 0;
  std::uint64_t total_bytes_ = 0;
};

// Returns the bytes of tensor data.
absl::StatusOr<std::uint64_t> StageWeights(ExportSource& source, std::span<Entry> entries,
                                           bool is_adapter, const ExportOptions& options,
                                           ExportFolder& folder) {
  std::vector<ExportedTensor> tensors;
  tensors.reserve(entries.size());
  for (Entry& entry : entries) {
    tensors.push_back(entry.output);
    const auto found =
        std::ranges::find(options.replacements, entry.source.tensor, &TensorData::tensor);
    entry.is_replaced = entry.buffer == nullptr && found != options.replacements.end();
    if (entry.is_replaced) entry.source = *found;
  }
  WeightWriter writer(source, options, entries);
  const auto append = [&](std::span<std::size_t> positions, FileWriter& file) {
    return writer.AppendAll(positions, file);
  };
  RETURN_IF_ERROR(is_adapter ? folder.StageAdapter(tensors, append)
                             : folder.StageWeights(tensors, options.max_file_bytes, append));
  return writer.total_bytes();
}

}  // namespace

absl::StatusOr<std::vector<std::string>> StageTexts(
    const std::map<std::string, std::string>& texts,
    absl::FunctionRef<absl::StatusOr<Tokenizer>()> own, const ExportOptions& options,
    ExportFolder& folder) {
  std::string config;
  for (const auto& [name, text] : texts) {
    const bool is_config = name == "config.json";
    if (is_config) config = options.dtype ? WithDType(text, *options.dtype) : text;
    RETURN_IF_ERROR(folder.StageText(name, is_config ? config : text));
  }
  if (options.tokenizer) {
    return StageTokenizer({.files = *options.tokenizer}, config, options.needs_tokenizer, folder);
  }
  ASSIGN_OR_RETURN(Tokenizer tokenizer, own());
  return StageTokenizer(std::move(tokenizer), config, /*is_needed=*/false, folder);
}

absl::StatusOr<Tokenizer> ExportSource::ReadTokenizer(const v1::JobSpec& spec) {
  ASSIGN_OR_RETURN(const TokenizerHint hint, TokenizerHintOf(spec));
  const auto read = [&](TensorId tensor, std::span<std::byte> into) {
    // A failed read may still be writing, so the memory needs an owner.
    const auto bytes = std::make_shared<std::vector<std::byte>>(into.size());
    RETURN_IF_ERROR(Read({{tensor, v1::MASTER, v1::U8, {View::OfHost(std::span(*bytes)), bytes}}}));
    std::ranges::copy(*bytes, into.begin());
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(JobFiles files, ReadJobFiles(spec, read));
  return Tokenizer{std::move(files), hint.is_guess, hint.note};
}

absl::StatusOr<ExportResult> ExportFrom(ExportSource& source,
                                        const std::filesystem::path& directory,
                                        const ExportOptions& options) {
  if (options.dtype && !FloatTypeOf(*options.dtype)) {
    return InvalidArgument("an export's dtype is float32, bfloat16 or float16, not ",
                           DTypeName(*options.dtype));
  }
  if (options.max_file_bytes == 0) return InvalidArgument("the largest file size must not be 0");
  ASSIGN_OR_RETURN(const std::unique_ptr<ExportFolder> folder, ExportFolder::Open(directory));
  ExportResult result;
  RETURN_IF_ERROR(source.WithOneVersion(
      [&](const v1::JobSpec& spec, const v1::JobState& state) -> absl::Status {
        // The spec has names that are about to become paths.
        RETURN_IF_ERROR(ValidateSpec(spec));
        ASSIGN_OR_RETURN(const ExportPlan plan, PlanExport(spec, state, options.form));
        ASSIGN_OR_RETURN(std::vector<Entry> entries,
                         ListEntries(spec, state, plan, options.dtype, source.has_weights()));
        const auto own = [&] { return source.ReadTokenizer(spec); };
        ASSIGN_OR_RETURN(result.notes, StageTexts(plan.texts, own, options, *folder));
        result.notes.insert(result.notes.begin(), plan.notes.begin(), plan.notes.end());
        ASSIGN_OR_RETURN(result.bytes,
                         StageWeights(source, entries, !plan.adapter.empty(), options, *folder));
        result.step = state.step();
        return absl::OkStatus();
      }));
  ASSIGN_OR_RETURN(result.files, folder->Publish());
  return result;
}

}  // namespace paramd::client
