#include "core/checkpoint.h"

#include <algorithm>
#include <array>
#include <set>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"
#include "nlohmann/json.hpp"

namespace paramd {
namespace {

using Paths = std::vector<std::filesystem::path>;

// Transformers looks for these names in this order.
constexpr std::array kUsualNames = {kSingleWeightFileName, kWeightIndexName, "pytorch_model.bin",
                                    "pytorch_model.bin.index.json"};

// A clone that was made without Git LFS has a few lines of text in place of each large file.
absl::Status CheckNotLfsPointer(const std::filesystem::path& path) {
  constexpr std::size_t kMaxPointerBytes = 1024;
  const absl::StatusOr<std::string> text = ReadFile(path, kMaxPointerBytes);
  if (absl::IsOutOfRange(text.status())) return absl::OkStatus();
  RETURN_IF_ERROR(text.status());
  if (!text->starts_with("version https://git-lfs")) return absl::OkStatus();
  return InvalidArgument(Printable(path),
                         " is a Git LFS pointer, not the file itself; run `git lfs pull` there");
}

// Gives the files that an index names, or any other file as it is.
absl::StatusOr<Paths> FollowIndex(const std::filesystem::path& path) {
  if (!path.native().ends_with(".index.json")) return Paths{path};
  RETURN_IF_ERROR(CheckNotLfsPointer(path));
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxSpecBytes));
  const auto index = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object() ||
      !std::all_of(map->begin(), map->end(), [](const auto& file) { return file.is_string(); })) {
    return InvalidArgument(Printable(path),
                           " is not JSON with a weight_map of file names; "
                           "download it again, or save it as plain JSON in UTF-8");
  }
  std::set<std::filesystem::path> files;
  for (const auto& file : *map) files.insert(path.parent_path() / file.get<std::string>());
  return Paths(files.begin(), files.end());
}

absl::StatusOr<Paths> ChooseInFolder(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListDirectory(folder));
  for (const char* name : kUsualNames) {
    if (std::ranges::count(names, name) > 0) return FollowIndex(folder / name);
  }
  std::vector<std::string> indexes;
  Paths files;
  for (const std::string& name : names) {
    if (name.starts_with('.')) continue;  // Such as macOS's "._model.safetensors".
    if (name.ends_with(".safetensors.index.json")) indexes.push_back(name);
    if (name.ends_with(".safetensors")) files.push_back(folder / name);
  }
  if (indexes.size() > 1) {
    return InvalidArgument(Printable(folder), " has several indexes (",
                           Printable(absl::StrJoin(indexes, ", ")), "); give the path of one");
  }
  if (!indexes.empty()) return FollowIndex(folder / indexes.front());
  if (files.empty()) {
    return NotFound(Printable(folder), " has no .safetensors file and no pytorch_model.bin");
  }
  return files;
}

bool IsNumber(absl::string_view text) {
  return !text.empty() && std::ranges::all_of(text, absl::ascii_isdigit);
}

}  // namespace

std::string WeightFileName(std::size_t index, std::size_t count) {
  if (count == 1) return kSingleWeightFileName;
  return absl::StrFormat("model-%05d-of-%05d.safetensors", index + 1, count);
}

bool IsNumberedWeightFileName(const std::string& name) {
  absl::string_view rest = name;
  if (!absl::ConsumePrefix(&rest, "model-") || !absl::ConsumeSuffix(&rest, ".safetensors")) {
    return false;
  }
  const std::vector<absl::string_view> numbers = absl::StrSplit(rest, "-of-");
  return numbers.size() == 2 && std::ranges::all_of(numbers, IsNumber);
}

std::string FormatWeightIndex(const std::map<std::string, std::string>& files,
                              std::uint64_t total_parameters, std::uint64_t total_bytes) {
  const nlohmann::json index = {
      {"metadata", {{"total_parameters", total_parameters}, {"total_size", total_bytes}}},
      {"weight_map", files}};
  return index.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

absl::StatusOr<Paths> ListWeightFiles(const std::filesystem::path& path) {
  std::error_code unused;  // A path that cannot be examined fails below, with the reason.
  const bool is_folder = std::filesystem::is_directory(path, unused);
  ASSIGN_OR_RETURN(Paths files, is_folder ? ChooseInFolder(path) : FollowIndex(path));
  for (const std::filesystem::path& file : files) RETURN_IF_ERROR(CheckNotLfsPointer(file));
  return files;
}

bool IsPickled(const std::filesystem::path& file) {
  const std::filesystem::path extension = file.extension();
  return extension == ".bin" || extension == ".pt" || extension == ".pth";
}

absl::StatusOr<std::vector<safetensors::Tensor>> ListCheckpoint(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const Paths files, ListWeightFiles(path));
  std::vector<safetensors::Tensor> tensors;
  std::set<std::string> seen;
  for (const std::filesystem::path& name : files) {
    if (IsPickled(name)) {
      return absl::UnimplementedError(Printable(name) + " has a format that only Python reads");
    }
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
