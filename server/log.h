#pragma once

#include <cstdint>
#include <string>

namespace paramd::server {

enum class Severity : std::uint8_t { kInfo, kWarning, kError };

struct LogEntry {
  Severity severity = Severity::kInfo;
  std::string message;
  std::string job;  // The job that the message concerns, if any.
};

// From now on each line is a JSON object. Call it before any thread starts.
void LogAsJson(std::uint32_t shard);

// Starts the log's thread, and sends the libraries' lines through it too.
void StartLog();

// Queues one line for standard error, and never waits for its reader. Thread-safe.
void Log(const LogEntry& entry);

// Logs the error with which the daemon exits. In the text format, the line has no time or level.
void LogFatal(const std::string& message);

// Waits up to a second for the lines so far to be written.
void FlushLog();

}  // namespace paramd::server
