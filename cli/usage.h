#pragma once

#include <string>

#include "CLI/CLI.hpp"

namespace paramd::cli {

// Returns the error for a command line that `app` could not parse. It suggests the commands or
// options that are near an unknown word, or else names the --help to read.
std::string ExplainUsage(const CLI::App& app, const std::string& problem);

}  // namespace paramd::cli
