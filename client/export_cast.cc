#include "client/export_cast.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

#include "core/dtype.h"
#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"
#include "kernels/cpu/optimizer.h"

namespace paramd::client {
namespace {

constexpr std::size_t kCastElements = 64 * kKiB;

// Returns the first finite value whose 16-bit form in `narrowed` is infinite.
std::optional<float> FindOverflow(const std::byte* values, v1::DType from,
                                  std::span<const std::uint16_t> narrowed, v1::DType to) {
  const std::uint16_t infinity = to == v1::F16 ? 0x7c00 : 0x7f80;
  for (std::size_t i = 0; i < narrowed.size(); ++i) {
    if ((narrowed[i] & 0x7fff) != infinity) continue;
    float value = 0;
    Convert(values + (i * SizeOf(from)), from, &value, v1::F32, 1);
    if (std::isfinite(value)) return value;
  }
  return std::nullopt;
}

}  // namespace

void Convert(const void* values, v1::DType from, void* into, v1::DType to, std::size_t count) {
  kernels::cpu::ThreadPool this_thread(1);
  const std::array segments = {kernels::ConvertSegment{.from = values,
                                                       .from_type = KernelType(from),
                                                       .to = into,
                                                       .to_type = KernelType(to),
                                                       .count = count}};
  kernels::cpu::Convert(segments, this_thread);
}

absl::Status AppendAs(const std::string& tensor, std::span<const std::byte> values, v1::DType from,
                      v1::DType to, FileWriter& writer) {
  if (from == to) return writer.Append(values);
  std::vector<std::uint16_t> converted;
  while (!values.empty()) {
    const std::size_t count = std::min(kCastElements, values.size() / SizeOf(from));
    converted.resize(count * SizeOf(to) / sizeof(std::uint16_t));
    Convert(values.data(), from, converted.data(), to, count);
    if (to != v1::F32) {
      if (const std::optional<float> value = FindOverflow(values.data(), from, converted, to)) {
        return absl::OutOfRangeError(absl::StrCat(Quoted(tensor), " holds ", *value,
                                                  ", which overflows in ", DTypeName(to),
                                                  "; export in a dtype with a wider range"));
      }
    }
    RETURN_IF_ERROR(writer.Append(std::as_bytes(std::span(converted))));
    values = values.subspan(count * SizeOf(from));
  }
  return absl::OkStatus();
}

std::string WithDType(std::string config, v1::DType to) {
  for (const std::string key : {R"("dtype")", R"("torch_dtype")"}) {
    for (std::size_t at = config.find(key); at != std::string::npos;
         at = config.find(key, at + 1)) {
      const std::size_t value = config.find_first_not_of(": \t\r\n", at + key.size());
      if (value == std::string::npos) break;
      for (const v1::DType from : {v1::F32, v1::BF16, v1::F16}) {
        const std::string old = '"' + DTypeName(from) + '"';
        if (config.compare(value, old.size(), old) != 0) continue;
        config.replace(value + 1, old.size() - 2, DTypeName(to));
      }
    }
  }
  return config;
}

}  // namespace paramd::client
