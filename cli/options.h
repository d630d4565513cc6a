// Options of paramctl whose values need parsing.
#pragma once

#include <optional>
#include <string>

#include "CLI/CLI.hpp"
#include "cli/plan.h"

namespace paramd::cli {

void AddDType(CLI::App& app, std::optional<v1::DType>& dtype);

void AddPlanOptions(CLI::App& app, std::string& model, PlanOptions& options);

}  // namespace paramd::cli
