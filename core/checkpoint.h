// Models as Hugging Face saves them: one file of weights, or several and an index.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/safetensors.h"

namespace paramd {

inline constexpr const char* kSingleWeightFileName = "model.safetensors";
inline constexpr const char* kWeightIndexName = "model.safetensors.index.json";

// The name of file `index`, counted from 0, of a model that is saved in `count` files.
std::string WeightFileName(std::size_t index, std::size_t count);

// Whether `name` is one that WeightFileName gives to one of several files.
bool IsNumberedWeightFileName(const std::string& name);

// The text of an index. `files` maps each tensor's name to the name of its file.
std::string FormatWeightIndex(const std::map<std::string, std::string>& files,
                              std::uint64_t total_parameters, std::uint64_t total_bytes);

// Lists the files that hold a model's weights, given one such file, an index or a folder. If a
// folder has the model in several forms, it lists the files that Transformers would load.
absl::StatusOr<std::vector<std::filesystem::path>> ListWeightFiles(
    const std::filesystem::path& path);

// Whether a weight file's name says that torch.save wrote it. Any other is taken for safetensors.
bool IsPickled(const std::filesystem::path& file);

// Lists a model's tensors from its files' headers. Returns UNIMPLEMENTED if a file is pickled.
absl::StatusOr<std::vector<safetensors::Tensor>> ListCheckpoint(const std::filesystem::path& path);

}  // namespace paramd
