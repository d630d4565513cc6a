// Models as Hugging Face saves them: one file of weights, or several and an index.
#pragma once

#include <filesystem>
#include <vector>

#include "absl/status/statusor.h"
#include "core/safetensors.h"

namespace paramd {

// The files that hold a model's weights, given one such file, an index of several, or a folder. Of
// a folder that has the model in several forms, they are those that Transformers would load.
absl::StatusOr<std::vector<std::filesystem::path>> ListWeightFiles(
    const std::filesystem::path& path);

// Whether a weight file's name says that torch.save wrote it. Any other is taken for safetensors.
bool IsPickled(const std::filesystem::path& file);

// The tensors of those files, from their headers alone; UNIMPLEMENTED if a file is pickled.
absl::StatusOr<std::vector<safetensors::Tensor>> ListCheckpoint(const std::filesystem::path& path);

}  // namespace paramd
