#include "server/log.h"

#include <array>
#include <cstdlib>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "core/text.h"
#include "google/protobuf/stubs/logging.h"
#include "grpc/support/log.h"
#include "nlohmann/json.hpp"
#include "server/log_writer.h"

namespace paramd::server {
namespace {

constexpr std::array kLevels = {"info", "warning", "error"};

std::optional<std::uint32_t> json_shard;

std::string LineOf(const LogEntry& entry) {
  const char* const level = kLevels.at(static_cast<std::size_t>(entry.severity));
  if (!json_shard) {
    return absl::StrCat(
        absl::FormatTime("[%Y-%m-%d %H:%M:%E3S]", absl::Now(), absl::LocalTimeZone()),
        " [paramd] [", level, "] ", Printable(entry.message), "\n");
  }
  using Json = nlohmann::ordered_json;
  Json line = {{"time", absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone())},
               {"level", level},
               {"shard", *json_shard},
               {"message", Printable(entry.message)}};
  if (!entry.job.empty()) line["job"] = entry.job;
  return line.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

LogWriter& Writer() {
  static auto* const writer = new LogWriter([](std::uint64_t lines) {
    return LineOf({Severity::kWarning,
                   absl::StrCat("dropped ", lines, " lines, since the log was not being read")});
  });
  return *writer;
}

void LogForGrpc(gpr_log_func_args* line) {
  Log({line->severity == GPR_LOG_SEVERITY_ERROR ? Severity::kError : Severity::kInfo,
       absl::StrCat("gRPC: ", line->message)});
}

void LogForProtobuf(google::protobuf::LogLevel level, const char* /*file*/, int /*line*/,
                    const std::string& message) {
  Log({Severity::kWarning, "protobuf: " + message});
  if (level == google::protobuf::LOGLEVEL_FATAL) FlushLog();
}

}  // namespace

void LogAsJson(std::uint32_t shard) { json_shard = shard; }

void StartLog() {
  Writer();
  if (secure_getenv("GRPC_VERBOSITY") != nullptr) gpr_set_log_function(LogForGrpc);
  google::protobuf::SetLogHandler(LogForProtobuf);
}

void Log(const LogEntry& entry) { Writer().Write(LineOf(entry)); }

void LogFatal(const std::string& message) {
  if (json_shard) {
    Log({Severity::kError, message});
  } else {
    Writer().Write("paramd: " + Printable(message) + "\n");
  }
  FlushLog();
}

void FlushLog() { Writer().Flush(); }

}  // namespace paramd::server
