// Options of paramctl whose values need parsing.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "CLI/CLI.hpp"
#include "cli/plan.h"

namespace paramd::cli {

CLI::Option* AddSize(CLI::App& app, const std::string& name, std::uint64_t& bytes,
                     const std::string& description);

void AddDType(CLI::App& app, std::optional<v1::DType>& dtype);

void AddPlanOptions(CLI::App& app, std::string& model, PlanOptions& options);

}  // namespace paramd::cli
