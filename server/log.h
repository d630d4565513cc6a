#pragma once

#include <cstdint>
#include <string>

namespace paramd::server {

enum class Severity : std::uint8_t { kInfo, kWarning, kError };

struct LogEntry {
  Severity severity = Severity::kInfo;
  std::string message;
  std::string job;  // The one that it concerns, if any.
};

// From now on each line is a JSON object. Call it before any thread starts.
void LogAsJson(std::uint32_t shard);

// One line on standard error. Thread-safe.
void Log(const LogEntry& entry);

// The line with which the daemon ends. As text, it has no time or level.
void LogFatal(const std::string& message);

}  // namespace paramd::server
