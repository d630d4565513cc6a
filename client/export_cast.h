// What changes when an export has another dtype than the job.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "core/file_stream.h"
#include "paramd/v1/job.pb.h"

namespace paramd::client {

// Converts `count` values among F32, BF16 and F16, as a shard would.
void Convert(const void* values, v1::DType from, void* into, v1::DType to, std::size_t count);

// Appends `values` as `to`. The dtypes are equal, or both among F32, BF16 and F16. A finite value
// that would become infinite is OUT_OF_RANGE, with a message that names `tensor`.
absl::Status AppendAs(const std::string& tensor, std::span<const std::byte> values, v1::DType from,
                      v1::DType to, FileWriter& writer);

// Sets each "dtype" and "torch_dtype" of a config.json to `to`, if it names F32, BF16 or F16.
// It edits the text, because Python writes JSON that strict parsers refuse, such as Infinity.
std::string WithDType(std::string config, v1::DType to);

}  // namespace paramd::client
