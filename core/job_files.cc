#include "core/job_files.h"

#include <climits>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd {
namespace {

constexpr std::string_view kFileTensorPrefix = "./";

std::string FilePathOf(const v1::TensorSpec& tensor) {
  return tensor.name().substr(kFileTensorPrefix.size());
}

}  // namespace

bool IsFileTensor(const v1::TensorSpec& tensor) {
  return tensor.name().starts_with(kFileTensorPrefix);
}

int ModelTensorCount(const v1::JobSpec& spec) {
  int count = spec.tensors_size();
  while (count > 0 && IsFileTensor(spec.tensors(count - 1))) --count;
  return count;
}

absl::Status ValidateFilePath(const std::string& path) {
  for (const absl::string_view part : absl::StrSplit(path, '/')) {
    if (part.empty() || part.size() > NAME_MAX || part.front() == '.' ||
        absl::StrContains(part, '\0')) {
      return InvalidArgument(Quoted(path), " is not a plain path inside a folder");
    }
  }
  return absl::OkStatus();
}

absl::Status ValidateFileTensors(const v1::JobSpec& spec) {
  const int first = ModelTensorCount(spec);
  if (first == 0) return InvalidArgument("a job needs a tensor that is not a file");
  std::uint64_t bytes = 0;
  for (int i = 0; i < spec.tensors_size(); ++i) {
    const v1::TensorSpec& tensor = spec.tensors(i);
    if (!IsFileTensor(tensor)) continue;
    RETURN_IF_ERROR(ValidateFilePath(FilePathOf(tensor)));
    if (i < first || tensor.dtype() != v1::U8) {
      return InvalidArgument(Quoted(tensor.name()),
                             " names a file, so it must be uint8 and follow the model's tensors");
    }
    bytes += ElementCount(tensor);
  }
  if (bytes <= kMaxJobFileBytes) return absl::OkStatus();
  return InvalidArgument("the tokenizer's files exceed ", FormatBytes(kMaxJobFileBytes));
}

void AddFileTensors(const JobFiles& files, v1::JobSpec& spec) {
  for (const auto& [path, content] : files) {
    v1::TensorSpec& tensor = *spec.add_tensors();
    tensor.set_name(std::string(kFileTensorPrefix) + path);
    tensor.add_unexported_names(tensor.name());
    tensor.add_shape(static_cast<std::int64_t>(content.size()));
    tensor.set_dtype(v1::U8);
  }
}

absl::StatusOr<JobFiles> ReadJobFiles(const v1::JobSpec& spec, ReadFileTensor read) {
  JobFiles files;
  for (int i = ModelTensorCount(spec); i < spec.tensors_size(); ++i) {
    std::string& content = files[FilePathOf(spec.tensors(i))];
    content.resize(ElementCount(spec.tensors(i)));
    if (content.empty()) continue;
    RETURN_IF_ERROR(read(static_cast<TensorId>(i), std::as_writable_bytes(std::span(content))));
  }
  return files;
}

}  // namespace paramd
