#include "server/log.h"

#include <array>

#include "core/text.h"
#include "spdlog/logger.h"
#include "spdlog/sinks/stdout_sinks.h"

namespace paramd::server {

void Log(Severity severity, const std::string& message) {
  static spdlog::logger logger("paramd", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  constexpr std::array kLevels = {spdlog::level::info, spdlog::level::warn, spdlog::level::err};
  logger.log(kLevels.at(static_cast<std::size_t>(severity)), Printable(message));
}

}  // namespace paramd::server
