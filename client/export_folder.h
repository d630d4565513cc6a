// The folder that an export goes to, and the file names that Hugging Face loaders look for in it.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace paramd::client {

inline constexpr const char* kWeightIndexName = "model.safetensors.index.json";

// For file `index`, from 0, of `count`.
std::string WeightFileName(std::size_t index, std::size_t count);

// Whether `name` is the index's, or one that WeightFileName could give.
bool IsWeightFileName(const std::string& name);

// Collects an export's files out of sight, then moves them into the folder. Whatever is not
// published goes with the object or, if the process is killed, with the next export.
class ExportFolder {
 public:
  // Creates the folder if it is missing.
  static absl::StatusOr<std::unique_ptr<ExportFolder>> Open(const std::filesystem::path& directory);

  ExportFolder(const ExportFolder&) = delete;
  ExportFolder& operator=(const ExportFolder&) = delete;
  ~ExportFolder();

  // Where to write, and sync, the file that will be called `name`.
  std::filesystem::path Stage(const std::string& name);

  // Moves the staged files in, in order, and removes the weight files of earlier exports. The
  // file that a loader opens first must be the last staged. Returns the names.
  absl::StatusOr<std::vector<std::string>> Publish();

 private:
  class Lock;

  explicit ExportFolder(std::filesystem::path directory);

  absl::Status RemoveAbandonedStaging() const;
  absl::StatusOr<bool> ReplacesIndexedWeights() const;

  std::filesystem::path directory_;
  std::filesystem::path staging_;
  std::unique_ptr<Lock> staging_lock_;  // Shows other exports that this one is alive.
  std::vector<std::string> names_;
};

}  // namespace paramd::client
