#include "core/checkpoint.h"

#include <algorithm>
#include <set>
#include <string>

#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"
#include "nlohmann/json.hpp"

namespace paramd {
namespace {

using Names = std::set<std::string>;

absl::StatusOr<Names> ReadIndex(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxSpecBytes));
  const auto index = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object() ||
      !std::all_of(map->begin(), map->end(), [](const auto& file) { return file.is_string(); })) {
    return InvalidArgument(Printable(path), " is not JSON with a weight_map of file names");
  }
  Names names;
  for (const auto& file : *map) names.insert(file.get<std::string>());
  return names;
}

// In the order in which Transformers looks, since a folder may hold the model in several forms.
absl::StatusOr<Names> ListWeightFiles(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const std::vector<std::string> all, ListDirectory(folder));
  if (std::ranges::count(all, "model.safetensors") > 0) return Names{"model.safetensors"};
  Names names;
  for (const std::string& name : all) {
    if (name.starts_with('.')) continue;  // Such as macOS's "._model.safetensors".
    if (name.ends_with(".safetensors.index.json")) return ReadIndex(folder / name);
    if (name.ends_with(".safetensors")) names.insert(name);
  }
  if (names.empty()) return NotFound(Printable(folder), " has no .safetensors file");
  return names;
}

}  // namespace

absl::StatusOr<std::vector<safetensors::Tensor>> ListCheckpoint(const std::filesystem::path& path) {
  std::vector<std::filesystem::path> files = {path};
  if (std::error_code unused; std::filesystem::is_directory(path, unused)) {
    ASSIGN_OR_RETURN(const Names names, ListWeightFiles(path));
    files.clear();
    for (const std::string& name : names) files.push_back(path / name);
  }
  std::vector<safetensors::Tensor> tensors;
  Names seen;
  for (const std::filesystem::path& name : files) {
    ASSIGN_OR_RETURN(File file, File::Open(name));
    ASSIGN_OR_RETURN(safetensors::Header header, safetensors::ReadHeader(file));
    for (safetensors::StoredTensor& stored : header.tensors) {
      if (!seen.insert(stored.tensor.name).second) {
        return InvalidArgument(Quoted(stored.tensor.name), " is in more than one file of ",
                               Printable(path));
      }
      tensors.push_back(std::move(stored.tensor));
    }
  }
  return tensors;
}

}  // namespace paramd
