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
#include "core/file.h"
#include "core/safetensors.h"
#include "core/status.h"
#include "core/text.h"
#include "nlohmann/json.hpp"

namespace paramd::client {
namespace {

constexpr std::size_t kBatchBytes = 64 * kMiB;

// One name in the export, and where its values come from.
struct Entry {
  safetensors::Tensor output;
  std::uint64_t count = 0;
  const v1::ModelBuffer* buffer = nullptr;  // If null, they are read from the shards.
  TensorData source;

  std::uint64_t output_bytes() const { return count * SizeOf(output.dtype); }
  std::uint64_t read_bytes() const { return buffer != nullptr ? 0 : count * SizeOf(source.dtype); }
  // With padding that keeps the next entry's memory aligned.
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
    entries.push_back({.output = {name, dtype, {tensor.shape().begin(), tensor.shape().end()}},
                       .count = ElementCount(tensor),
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
    entries.push_back(
        {.output = {buffer.name(), buffer.dtype(), {buffer.shape().begin(), buffer.shape().end()}},
         .count = buffer.data().size() / SizeOf(buffer.dtype()),
         .buffer = &buffer});
  }
  absl::flat_hash_set<std::string> names;
  for (const Entry& entry : entries) {
    if (!names.insert(entry.output.name).second) {
      return FailedPrecondition(Quoted(entry.output.name), " names both a weight and a buffer");
    }
  }
  return entries;
}

// Cuts `entries` into runs of at most `limit` bytes, or of one entry. There is always one run.
std::vector<std::span<Entry>> Split(std::span<Entry> entries, std::uint64_t (Entry::*size)() const,
                                    std::uint64_t limit) {
  std::vector<std::span<Entry>> runs;
  std::size_t begin = 0;
  std::uint64_t bytes = 0;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const std::uint64_t more = (entries[i].*size)();
    if (i > begin && bytes + more > limit) {
      runs.push_back(entries.subspan(begin, i - begin));
      begin = i;
      bytes = 0;
    }
    bytes += more;
  }
  runs.push_back(entries.subspan(begin));
  return runs;
}

// Streams entries from a held job into files, a batch at a time.
class WeightWriter {
 public:
  WeightWriter(Job& job, const ExportOptions& options, std::span<const Entry> entries)
      : job_(job), options_(options) {
    std::uint64_t largest = 0;
    std::uint64_t all = 0;
    for (const Entry& entry : entries) {
      total_bytes_ += entry.output_bytes();
      largest = std::max(largest, entry.batch_bytes());
      all += entry.batch_bytes();
    }
    const auto memory = std::make_shared<std::vector<std::byte>>(
        std::max(largest, std::min<std::uint64_t>(all, kBatchBytes)));
    memory_ = {.view = View::OfHost(std::span(*memory)), .owner = memory};
  }

  std::uint64_t total_bytes() const { return total_bytes_; }

  absl::Status WriteFile(const std::filesystem::path& path, std::span<Entry> entries) {
    std::ranges::stable_sort(entries, std::greater(),
                             [](const Entry& entry) { return SizeOf(entry.output.dtype); });
    std::vector<safetensors::Tensor> tensors;
    for (const Entry& entry : entries) tensors.push_back(entry.output);
    ASSIGN_OR_RETURN(const std::unique_ptr<FileWriter> writer,
                     safetensors::Create(path, tensors, {{"format", "pt"}}));
    for (const std::span<Entry> batch : Split(entries, &Entry::batch_bytes, kBatchBytes)) {
      RETURN_IF_ERROR(Read(batch));
      for (const Entry& entry : batch) RETURN_IF_ERROR(Append(entry, *writer));
    }
    return writer->Finish().status();
  }

 private:
  absl::Status Read(std::span<Entry> batch) {
    std::vector<TensorData> into;
    std::size_t offset = 0;
    for (Entry& entry : batch) {
      entry.source.memory = memory_.Slice(offset, entry.read_bytes());
      offset += entry.batch_bytes();
      if (entry.read_bytes() != 0) into.push_back(entry.source);
    }
    return into.empty() ? absl::OkStatus() : job_.Read(into);
  }

  absl::Status Append(const Entry& entry, FileWriter& writer) {
    RETURN_IF_ERROR(entry.buffer != nullptr
                        ? writer.Append(std::as_bytes(std::span(entry.buffer->data())))
                        : AppendAs(entry.output.name, entry.source.memory.view.HostBytes(),
                                   entry.source.dtype, entry.output.dtype, writer));
    done_bytes_ += entry.output_bytes();
    if (options_.progress) options_.progress(done_bytes_, total_bytes_);
    return options_.interrupt ? options_.interrupt() : absl::OkStatus();
  }

  Job& job_;
  const ExportOptions& options_;
  Buffer memory_;
  std::uint64_t done_bytes_ = 0;
  std::uint64_t total_bytes_ = 0;
};

std::string IndexOf(const std::vector<std::span<Entry>>& files) {
  nlohmann::json weight_map;
  std::uint64_t bytes = 0;
  std::uint64_t parameters = 0;
  for (std::size_t i = 0; i < files.size(); ++i) {
    for (const Entry& entry : files[i]) {
      weight_map[entry.output.name] = WeightFileName(i, files.size());
      bytes += entry.output_bytes();
      if (entry.buffer == nullptr) parameters += entry.count;
    }
  }
  const nlohmann::json index = {
      {"metadata", {{"total_parameters", parameters}, {"total_size", bytes}}},
      {"weight_map", std::move(weight_map)}};
  return index.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

// The job is held.
absl::Status StageWeights(Job& job, const ExportOptions& options, ExportFolder& folder,
                          ExportResult& result) {
  const std::uint64_t revision = job.revision();
  ASSIGN_OR_RETURN(const v1::JobState state, job.ReadState());
  ASSIGN_OR_RETURN(std::vector<Entry> entries, ListEntries(job.spec(), state, options.dtype));
  const std::vector<std::span<Entry>> files =
      Split(entries, &Entry::output_bytes, options.max_file_bytes);
  WeightWriter writer(job, options, entries);
  for (std::size_t i = 0; i < files.size(); ++i) {
    RETURN_IF_ERROR(writer.WriteFile(folder.Stage(WeightFileName(i, files.size())), files[i]));
  }
  // A hold cannot keep a job from going back to its head when a shard is lost.
  if (job.revision() != revision || job.step() != state.step()) {
    return Aborted("job ", Quoted(job.name()), " changed during the export; export it again");
  }
  result.step = state.step();
  result.bytes = writer.total_bytes();
  if (files.size() == 1) return absl::OkStatus();
  return WriteNewFile(folder.Stage(kWeightIndexName), IndexOf(files));
}

absl::Status StageTextFiles(const v1::JobSpec& spec, std::optional<v1::DType> dtype,
                            ExportFolder& folder) {
  // The names come from the server, and are about to become paths.
  RETURN_IF_ERROR(ValidateSpec(spec));
  const std::map<std::string, std::string> sorted(spec.export_files().begin(),
                                                  spec.export_files().end());
  for (const auto& [name, text] : sorted) {
    if (IsWeightFileName(name)) {
      return FailedPrecondition("the job's export file ", Quoted(name),
                                " has a weight file's name");
    }
    const bool retype = dtype && name == "config.json";
    RETURN_IF_ERROR(WriteNewFile(folder.Stage(name), retype ? WithDType(text, *dtype) : text));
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
