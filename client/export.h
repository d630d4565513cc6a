#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/job.h"

namespace paramd::client {

enum class ExportForm : std::uint8_t {
  // What from_pretrained loads: a Transformers model without its wrapper, or a PEFT adapter alone.
  // An adapter that cannot be written alone is an error. Any other model is written as with kRaw.
  kLoadable,
  kLoadableOrRaw,  // The same, but such an adapter's model is written as with kRaw too.
  kRaw,            // The model's whole state dict, under the job's own names.
};

struct ExportOptions {
  ExportForm form = ExportForm::kLoadable;
  // The dtype of the floating-point weights: F32, BF16 or F16, rounded once from their masters.
  // By default each weight keeps its own dtype. Buffers and float64 weights always keep theirs.
  std::optional<v1::DType> dtype;
  // Weights or masters in host memory, which are written in place of the job's.
  std::vector<TensorData> replacements;
  // The most tensor data in one file. A larger tensor gets a file of its own.
  std::uint64_t max_file_bytes = 5'000'000'000;
  // Files by relative path, which are written in place of the job's tokenizer.
  std::optional<std::map<std::string, std::string>> tokenizer;
  // Whether it is an error if that one is damaged or another model's. Otherwise it is left out.
  bool needs_tokenizer = true;
  std::function<void(std::uint64_t done_bytes, std::uint64_t total_bytes)> progress;
  // The progress of checking a snapshot's files, which comes first.
  std::function<void(std::uint64_t done_bytes, std::uint64_t total_bytes)> verifying;
  // Called after each tensor is written. If it returns an error, the export ends with that error.
  std::function<absl::Status()> interrupt;
};

struct ExportResult {
  std::string job;
  std::string snapshot;  // Empty if the live job was exported.
  std::uint64_t step = 0;
  std::uint64_t bytes = 0;         // Counts tensor data only.
  std::vector<std::string> files;  // Names within the directory.
  std::vector<std::string> notes;  // What the user should know, such as why there is no tokenizer.
};

// Writes one version of the job's weights and buffers into `directory`, as Hugging Face
// safetensors, with the job's export files and tokenizer. Steps wait meanwhile. An earlier export
// there is replaced only once the new one is complete, and several processes may export at once.
absl::StatusOr<ExportResult> Export(Job& job, const std::filesystem::path& directory,
                                    const ExportOptions& options = {});

struct SnapshotLocation {
  // A snapshot directory, a data directory with one inside, a portable snapshot, or a framework's
  // checkpoint. It may be in S3.
  std::filesystem::path folder;
  std::string job;   // It may be empty for the last two kinds of folder.
  std::string name;  // Empty means the head, or the folder's only snapshot.
  // If set, a namesake that was created at another time is refused.
  std::optional<std::int64_t> created_unix_ms;
};

// Writes the files that Export would have written at the snapshot's step. It needs no cluster, and
// disturbs none. All of the snapshot's checksums are verified before any value is used.
absl::StatusOr<ExportResult> ExportSnapshot(const SnapshotLocation& location,
                                            const std::filesystem::path& directory,
                                            const ExportOptions& options = {});

}  // namespace paramd::client
