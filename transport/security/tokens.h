#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace paramd::transport {

// A call carries its token as the metadata "authorization: Bearer TOKEN".
inline constexpr const char* kAuthorizationKey = "authorization";
inline constexpr const char* kBearerPrefix = "Bearer ";

// A random name that a channel sends with all its calls. When a later call with that name brings a
// new token, the channel's open streams adopt it, so that they outlast a rotation.
inline constexpr const char* kCallerKey = "paramd-caller";

// Every line of a token file, without the spaces around it.
std::vector<std::string> TokenLines(const std::string& text);

// The file has one token on each line. Blank lines and those that start with '#' are skipped. No
// error quotes the file's contents.
absl::StatusOr<std::vector<std::string>> ReadTokens(const std::filesystem::path& path);

// Like ReadTokens, but fails if the file has no token.
absl::StatusOr<std::vector<std::string>> ReadSomeTokens(const std::filesystem::path& path);

}  // namespace paramd::transport
