#pragma once

#include <cstdint>
#include <string>

namespace paramd::server {

enum class Severity : std::uint8_t { kInfo, kWarning, kError };

// One line on standard error. Thread-safe.
void Log(Severity severity, const std::string& message);

}  // namespace paramd::server
