#include "transport/security/tokens.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/file.h"
#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::transport {
namespace {

constexpr std::size_t kShortestToken = 16;
constexpr std::size_t kLongestToken = 4096;  // gRPC allows 8 KiB of metadata.

absl::Status ValidateToken(absl::string_view token) {
  if (!std::ranges::all_of(token, absl::ascii_isgraph)) {
    return InvalidArgument("a token is printable ASCII, without spaces");
  }
  if (token.size() < kShortestToken || token.size() > kLongestToken) {
    return InvalidArgument("a token has ", kShortestToken, " to ", kLongestToken, " characters");
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<std::string> TokenLines(const std::string& text) {
  std::vector<std::string> lines = absl::StrSplit(
      absl::StrReplaceAll(absl::StripPrefix(text, "\xef\xbb\xbf"), {{"\r\n", "\n"}, {"\r", "\n"}}),
      '\n');
  for (std::string& line : lines) absl::StripAsciiWhitespace(&line);
  return lines;
}

absl::StatusOr<std::vector<std::string>> ReadTokens(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMiB));
  if (absl::StrContains(text, '\0')) {
    return InvalidArgument(Quoted(path), " is binary or UTF-16; save it as UTF-8");
  }
  std::vector<std::string> tokens;
  int number = 0;
  for (const std::string& line : TokenLines(text)) {
    ++number;
    if (line.empty() || line.front() == '#') continue;
    RETURN_IF_ERROR(
        Annotate(ValidateToken(line), absl::StrCat("line ", number, " of ", Quoted(path))));
    tokens.emplace_back(line);
  }
  return tokens;
}

absl::StatusOr<std::vector<std::string>> ReadSomeTokens(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(std::vector<std::string> tokens, ReadTokens(path));
  if (tokens.empty()) return InvalidArgument(Quoted(path), " holds no token");
  return tokens;
}

}  // namespace paramd::transport
