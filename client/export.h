#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/job.h"

namespace paramd::client {

struct ExportOptions {
  // The dtype of the floating-point weights: F32, BF16 or F16, rounded once from their masters.
  // By default each weight keeps its own dtype. Buffers and float64 weights always keep theirs.
  std::optional<v1::DType> dtype;
  // Weights or masters in host memory, which are written in place of the job's.
  std::vector<TensorData> replacements;
  // The most tensor data in one file. A larger tensor gets a file of its own.
  std::uint64_t max_file_bytes = 5'000'000'000;
  std::function<void(std::uint64_t done_bytes, std::uint64_t total_bytes)> progress;
  // Called after each tensor is written. If it returns an error, the export ends with that error.
  std::function<absl::Status()> interrupt;
};

struct ExportResult {
  std::uint64_t step = 0;
  std::uint64_t bytes = 0;         // Counts tensor data only.
  std::vector<std::string> files;  // Names within the directory.
};

// Writes one version of the job's weights and buffers into `directory`, as Hugging Face
// safetensors, with the job's export files beside them. Steps wait meanwhile. An earlier export
// there is replaced only once the new one is complete, and several processes may export at once.
absl::StatusOr<ExportResult> Export(Job& job, const std::filesystem::path& directory,
                                    const ExportOptions& options = {});

}  // namespace paramd::client
