// A command-line option such as --memory-limit=16GiB. Only programs that link CLI11 include this.
#pragma once

#include <CLI/CLI.hpp>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd {

// `Size` is std::uint64_t or std::optional<std::uint64_t>.
template <typename Size>
CLI::Option* AddSize(CLI::App& app, const std::string& name, Size& size,
                     const std::string& description) {
  // CLI11 wraps a negative size round to a huge one.
  const auto check = [](const std::string& bytes) -> std::string {
    std::int64_t value = 0;
    return absl::SimpleAtoi(bytes, &value) && value >= 0 ? "" : "it must not be negative";
  };
  return app
      .add_option_function<std::uint64_t>(
          name, [&size](std::uint64_t bytes) { size = bytes; }, description)
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->check(check)
      ->type_name("SIZE");
}

// Reads a size as such an option would. An error starts with `name`.
inline absl::StatusOr<std::uint64_t> ParseSize(const std::string& name, const std::string& text) {
  CLI::App app;
  std::uint64_t size = 0;
  AddSize(app, "--size", size, "");
  try {
    app.parse(std::vector<std::string>{text, "--size"});  // CLI11 takes the words in reverse.
  } catch (const CLI::ParseError&) {
    return InvalidArgument(name, " must be a size in whole units, such as 4GiB or 500MB, not ",
                           Quoted(text));
  }
  return size;
}

}  // namespace paramd
