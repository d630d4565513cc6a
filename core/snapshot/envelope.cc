#include "core/snapshot/envelope.h"

#include <charconv>
#include <cstdint>
#include <optional>
#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "core/checksum.h"
#include "core/status.h"

namespace paramd::snapshot {
namespace {

constexpr absl::string_view kClosing = "}\n";

std::string Opening(std::uint64_t format, const std::string& checksum) {
  return absl::StrCat(R"({"format": )", format, R"(, "checksum": ")", checksum,
                      R"(", "content": )");
}

// This relies only on "format" being the first key, which is all that later formats promise.
std::optional<std::uint64_t> FormatOf(absl::string_view text) {
  for (const char* token : {"{", R"("format")", ":"}) {
    if (!absl::ConsumePrefix(&text, token)) return std::nullopt;
    text = absl::StripLeadingAsciiWhitespace(text);
  }
  std::uint64_t format = 0;
  if (std::from_chars(text.begin(), text.end(), format).ec != std::errc()) return std::nullopt;
  return format;
}

std::string WrapAs(std::uint64_t format, const std::string& content) {
  Checksum checksum;
  checksum.Add(std::as_bytes(std::span(content)));
  return absl::StrCat(Opening(format, checksum.Hex()), content, kClosing);
}

}  // namespace

std::string WrapInEnvelope(const std::string& content) { return WrapAs(kFormat, content); }

absl::StatusOr<std::string> UnwrapEnvelope(const std::string& text) {
  const std::optional<std::uint64_t> format = FormatOf(text);
  if (!format || *format == 0)
    return DataLoss("is damaged: it does not start with a format number");
  if (*format > kFormat) {
    return FailedPrecondition("has format ", *format, ", which needs a newer paramd: version ",
                              PARAMD_VERSION, " reads up to format ", kFormat);
  }
  const std::size_t opening = Opening(*format, std::string(Checksum::kHexDigits, '0')).size();
  if (text.size() < opening + kClosing.size()) return DataLoss("is truncated");
  std::string content = text.substr(opening, text.size() - opening - kClosing.size());
  if (WrapAs(*format, content) != text)
    return DataLoss("is damaged: its checksum does not match its content");
  return content;
}

}  // namespace paramd::snapshot
