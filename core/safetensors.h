// The safetensors format: the header's length, a JSON header, then the tensors' bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/file.h"
#include "core/file_stream.h"
#include "paramd/v1/job.pb.h"

namespace paramd::safetensors {

inline constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;
inline constexpr const char* kMetadataKey = "__metadata__";

using Metadata = std::map<std::string, std::string>;

struct Tensor {
  std::string name;
  v1::DType dtype = v1::DTYPE_UNSPECIFIED;
  std::vector<std::int64_t> shape;
  bool is_float8 = false;  // No job holds 8-bit floats, so they are read with the dtype U8.

  bool operator==(const Tensor&) const = default;
};

struct StoredTensor {
  Tensor tensor;
  std::uint64_t offset = 0;  // Counts from the start of the file.
  std::uint64_t bytes = 0;
};

struct Header {
  std::vector<StoredTensor> tensors;  // Sorted by offset.
  Metadata metadata;
};

// Starts a new file with its header. The caller appends the tensors' bytes in the same order, and
// finishes it. List wider dtypes first: the format has no padding, and readers that map the file
// want each tensor aligned.
absl::StatusOr<std::unique_ptr<FileWriter>> Create(const std::filesystem::path& path,
                                                   std::span<const Tensor> tensors,
                                                   const Metadata& metadata);

// Checks that the tensors have distinct names and known dtypes, and fill the rest of the file
// exactly. Otherwise it returns DATA_LOSS, with the file's name in the message.
absl::StatusOr<Header> ReadHeader(Source& file);

// Parses and checks a header's JSON text. `data_bytes` is the size of the data that follows it.
absl::StatusOr<Header> ParseHeader(std::string_view json, std::uint64_t data_bytes);

}  // namespace paramd::safetensors
