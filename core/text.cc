#include "core/text.h"

#include <array>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "google/protobuf/stubs/common.h"

namespace paramd {

bool IsUtf8(const std::string& text) {
  return google::protobuf::internal::IsStructurallyValidUTF8(text);
}

std::string Printable(const std::string& text) {
  const bool utf8 = IsUtf8(text);
  const auto byte = [&](std::size_t i) { return static_cast<unsigned char>(text[i]); };
  std::string result;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (utf8 && byte(i) == 0xc2 && byte(i + 1) < 0xa0) {  // The C1 controls.
      absl::StrAppendFormat(&result, "\\u%04x", byte(++i));
    } else if (byte(i) < 0x20 || byte(i) == 0x7f || (!utf8 && byte(i) > 0x7f)) {
      absl::StrAppendFormat(&result, "\\x%02x", byte(i));
    } else {
      result += text[i];
    }
  }
  return result;
}

std::string Quoted(const std::string& text) {
  constexpr std::size_t kLongest = 300;
  return absl::StrCat("'", Printable(text.substr(0, kLongest)),
                      text.size() > kLongest ? "...'" : "'");
}

std::string FormatBytes(std::uint64_t bytes) {
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  double value = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; value >= 1024; ++unit) value /= 1024;
  return absl::StrFormat("%.1f %s", value, kUnits.at(unit));
}

std::string FormatShape(absl::Span<const std::int64_t> shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

std::string NameShards(absl::Span<const std::uint32_t> shards) {
  if (shards.empty()) return "";
  return absl::StrCat(shards.size() == 1 ? "shard " : "shards ", absl::StrJoin(shards, ", "));
}

std::string RandomHex() {
  std::random_device random;
  return absl::StrFormat("%08x%08x", random(), random());
}

}  // namespace paramd
