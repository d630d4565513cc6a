#include "core/s3/settings.h"

#include <cstdlib>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/file.h"
#include "core/limits.h"

namespace paramd::s3 {
namespace {

void ReadSection(const std::string& variable, const std::string& file, const std::string& profile,
                 std::map<std::string, std::string>& settings) {
  const std::string named = Variable(variable);
  const std::string text =
      ReadFile(named.empty() ? Variable("HOME") + "/.aws/" + file : named, kMiB).value_or("");
  bool is_inside = false;
  for (absl::string_view line : absl::StrSplit(absl::StripPrefix(text, "\xEF\xBB\xBF"), '\n')) {
    line = absl::StripAsciiWhitespace(line);
    if (absl::ConsumePrefix(&line, "[")) {
      const absl::string_view title = absl::StripAsciiWhitespace(line.substr(0, line.find(']')));
      is_inside =
          absl::StripLeadingAsciiWhitespace(absl::StripPrefix(title, "profile ")) == profile;
    } else if (is_inside) {  // A comment makes a key that nobody asks for.
      const std::pair<absl::string_view, absl::string_view> entry =
          absl::StrSplit(line, absl::MaxSplits('=', 1));
      settings[absl::AsciiStrToLower(absl::StripAsciiWhitespace(entry.first))] =
          std::string(absl::StripAsciiWhitespace(entry.second));
    }
  }
}

}  // namespace

std::string Variable(const std::string& name) {
  const char* const value = secure_getenv(name.c_str());
  return value == nullptr ? "" : std::string(absl::StripAsciiWhitespace(value));
}

std::map<std::string, std::string> ReadProfile() {
  const std::string named = Variable("AWS_PROFILE");
  const std::string profile = named.empty() ? "default" : named;
  std::map<std::string, std::string> settings;
  ReadSection("AWS_CONFIG_FILE", "config", profile, settings);
  ReadSection("AWS_SHARED_CREDENTIALS_FILE", "credentials", profile, settings);
  return settings;
}

}  // namespace paramd::s3
