#include "core/snapshot/layout.h"

#include <algorithm>
#include <charconv>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "core/limits.h"
#include "core/spec.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::snapshot {
namespace {

constexpr const char* kManifestSuffix = ".json";
constexpr const char* kPoolSuffix = ".safetensors";

bool IsPlain(char c) {
  return (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || c == '-' || c == '_';
}

}  // namespace

std::string EscapeName(const std::string& name) {
  std::string escaped;
  for (std::size_t i = 0; i < name.size(); ++i) {
    const bool inner_dot = name[i] == '.' && i != 0 && i + 1 != name.size();
    if (IsPlain(name[i]) || inner_dot) {
      escaped += name[i];
    } else {
      absl::StrAppendFormat(&escaped, "%%%02X", static_cast<unsigned char>(name[i]));
    }
  }
  return escaped;
}

std::optional<std::string> UnescapeName(const std::string& escaped) {
  std::string name;
  for (std::size_t i = 0; i < escaped.size(); ++i) {
    auto byte = static_cast<unsigned char>(escaped[i]);
    if (byte == '%' && i + 2 < escaped.size()) {
      std::from_chars(&escaped[i + 1], &escaped[i + 3], byte, 16);
      i += 2;
    }
    name += static_cast<char>(byte);
  }
  // Escaping again also catches bad digits.
  if (!ValidateName("stored", name).ok() || EscapeName(name) != escaped) return std::nullopt;
  return name;
}

std::optional<std::string> SnapshotOfManifest(const std::string& file_name) {
  absl::string_view stem = file_name;
  if (!absl::ConsumeSuffix(&stem, kManifestSuffix)) return std::nullopt;
  return UnescapeName(std::string(stem));
}

std::string NewPoolFileName(v1::SnapshotFile::Content content) {
  return absl::StrCat(absl::AsciiStrToLower(v1::SnapshotFile::Content_Name(content)), "-",
                      RandomHex(), kPoolSuffix);
}

bool IsPoolFileName(const std::string& name) {
  absl::string_view stem = name;
  return absl::ConsumeSuffix(&stem, kPoolSuffix) && !stem.empty() && stem.size() <= kMaxNameBytes &&
         std::ranges::all_of(stem, IsPlain);
}

std::filesystem::path JobsDirectory(const std::filesystem::path& root) { return root / "jobs"; }

absl::StatusOr<JobPaths> JobPaths::Of(const std::filesystem::path& root, const std::string& job) {
  RETURN_IF_ERROR(ValidateName("job", job));
  return JobPaths(JobsDirectory(root) / EscapeName(job));
}

absl::StatusOr<std::filesystem::path> JobPaths::Manifest(const std::string& snapshot) const {
  RETURN_IF_ERROR(ValidateName("snapshot", snapshot));
  return manifests() / (EscapeName(snapshot) + kManifestSuffix);
}

absl::StatusOr<std::filesystem::path> JobPaths::PoolFile(const std::string& name) const {
  if (!IsPoolFileName(name)) return InvalidArgument(Quoted(name), " is no snapshot file's name");
  return pool() / name;
}

}  // namespace paramd::snapshot
