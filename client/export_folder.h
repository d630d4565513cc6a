// Writes a model into a folder, in the form that Hugging Face's loaders expect.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/file_stream.h"
#include "core/safetensors.h"

namespace paramd::client {

struct ExportedTensor {
  safetensors::Tensor header;
  bool is_parameter = true;  // The index does not count buffers among the model's parameters.

  std::uint64_t count() const;
  std::uint64_t bytes() const;
};

// Cuts `items` into runs of at most `limit` bytes, or of one item. There is at least one run.
std::vector<std::span<std::size_t>> SplitBySize(
    std::span<std::size_t> items, absl::FunctionRef<std::uint64_t(std::size_t item)> bytes_of,
    std::uint64_t limit);

// Collects an export's files in a hidden folder, then moves them into place. The destructor removes
// files that were not published. If the process is killed, the next export removes them.
class ExportFolder {
 public:
  // Creates the folder if it is missing.
  static absl::StatusOr<std::unique_ptr<ExportFolder>> Open(const std::filesystem::path& directory);

  ExportFolder(const ExportFolder&) = delete;
  ExportFolder& operator=(const ExportFolder&) = delete;
  ~ExportFolder();

  const std::filesystem::path& directory() const { return directory_; }

  // `name` may have subfolders. An adapter's configuration is refused in a folder that has a
  // model's, and the other way round, since a loader would combine the two.
  absl::Status StageText(const std::string& name, const std::string& text);
  bool IsStaged(const std::string& name) const;

  // Makes Publish remove this file of the folder, unless it replaces it.
  void Supersede(const std::string& name) { superseded_.push_back(name); }

  // Appends the values of the tensors at `positions` in the list to `file`, in that order.
  using AppendValues =
      absl::FunctionRef<absl::Status(std::span<std::size_t> positions, FileWriter& file)>;

  // Writes safetensors files, calling `append` once for each, and an index if there are several.
  // Call it once, after every StageText, so that a loader never finds weights without their config.
  absl::Status StageWeights(std::span<const ExportedTensor> tensors, std::uint64_t max_file_bytes,
                            AppendValues append);

  // Takes the place of StageWeights for a PEFT adapter, which is always one file.
  absl::Status StageAdapter(std::span<const ExportedTensor> tensors, AppendValues append);

  // Moves the staged files in, in order, and removes the weight files of earlier exports. Returns
  // the names of the new files.
  absl::StatusOr<std::vector<std::string>> Publish();

 private:
  class Lock;

  explicit ExportFolder(std::filesystem::path directory);

  // Returns where to write, and sync, the file that will be called `name`.
  std::filesystem::path Stage(const std::string& name);
  absl::Status StageTensors(const std::string& name, std::span<const ExportedTensor> tensors,
                            std::span<std::size_t> positions, AppendValues append);
  absl::Status RemoveAbandonedStaging() const;
  absl::StatusOr<bool> ReplacesIndexedWeights() const;

  std::filesystem::path directory_;
  std::filesystem::path staging_;
  std::unique_ptr<Lock> staging_lock_;  // Shows other exports that this one is alive.
  std::vector<std::string> names_;
  std::vector<std::string> superseded_;
};

}  // namespace paramd::client
