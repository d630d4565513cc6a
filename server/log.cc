#include "server/log.h"

#include <array>
#include <iostream>
#include <optional>

#include "absl/time/clock.h"
#include "core/text.h"
#include "nlohmann/json.hpp"
#include "spdlog/logger.h"
#include "spdlog/sinks/stdout_sinks.h"

namespace paramd::server {
namespace {

constexpr std::array kLevels = {spdlog::level::info, spdlog::level::warn, spdlog::level::err};

std::optional<std::uint32_t> json_shard;

spdlog::logger& Logger() {
  static spdlog::logger logger("paramd", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  return logger;
}

std::string AsJson(const LogEntry& entry, spdlog::level::level_enum level, std::uint32_t shard) {
  using Json = nlohmann::ordered_json;
  Json line = {{"time", absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone())},
               {"level", spdlog::level::to_string_view(level).data()},
               {"shard", shard},
               {"message", Printable(entry.message)}};
  if (!entry.job.empty()) line["job"] = entry.job;
  return line.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

}  // namespace

void LogAsJson(std::uint32_t shard) {
  json_shard = shard;
  Logger().set_pattern("%v");
}

void Log(const LogEntry& entry) {
  const spdlog::level::level_enum level = kLevels.at(static_cast<std::size_t>(entry.severity));
  Logger().log(level, json_shard ? AsJson(entry, level, *json_shard) : Printable(entry.message));
}

void LogFatal(const std::string& message) {
  if (json_shard) return Log({Severity::kError, message});
  std::cerr << "paramd: " + Printable(message) + "\n";
}

}  // namespace paramd::server
