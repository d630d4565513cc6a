// Models as Hugging Face saves them: one safetensors file, or several and an index.
#pragma once

#include <filesystem>
#include <vector>

#include "absl/status/statusor.h"
#include "core/safetensors.h"

namespace paramd {

// The tensors of a file or a folder, from the headers alone.
absl::StatusOr<std::vector<safetensors::Tensor>> ListCheckpoint(const std::filesystem::path& path);

}  // namespace paramd
