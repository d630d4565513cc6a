// Files that a job carries for its exports, such as a tokenizer's. Each is a frozen tensor of bytes
// named "./<path>", which no parameter can be. So it is stored once, and survives whatever the job
// does. These tensors stay behind the model's, even as the job grows, and trainers never see them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/limits.h"
#include "core/spec.h"

namespace paramd {

inline constexpr std::uint64_t kMaxJobFileBytes = 256 * kMiB;  // For all of a job's files.

// The contents of files, by relative path.
using JobFiles = std::map<std::string, std::string>;

bool IsFileTensor(const v1::TensorSpec& tensor);

// How many tensors come before those of the files.
int ModelTensorCount(const v1::JobSpec& spec);

// Accepts a path that stays inside a folder and names nothing hidden.
absl::Status ValidateFilePath(const std::string& path);

// The part of ValidateSpec that concerns files. The tensors' shapes must be valid.
absl::Status ValidateFileTensors(const v1::JobSpec& spec);

// Appends a tensor for each file, in the map's order.
void AddFileTensors(const JobFiles& files, v1::JobSpec& spec);

using ReadFileTensor = absl::FunctionRef<absl::Status(TensorId tensor, std::span<std::byte> into)>;

// Returns the files of a valid spec.
absl::StatusOr<JobFiles> ReadJobFiles(const v1::JobSpec& spec, ReadFileTensor read);

}  // namespace paramd
