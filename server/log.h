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

// Starts the log's thread, and sends the libraries' lines through it too.
void StartLog();

// One line on standard error. It never waits for the reader. Thread-safe.
void Log(const LogEntry& entry);

// The line with which the daemon ends. As text, it has no time or level.
void LogFatal(const std::string& message);

// Waits up to a second for the lines so far to be written.
void FlushLog();

}  // namespace paramd::server
