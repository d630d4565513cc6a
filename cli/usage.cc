#include "cli/usage.h"

#include <vector>

#include "client/near_names.h"
#include "core/text.h"

namespace paramd::cli {
namespace {

// Includes the commands of groups, so that "history" leads to "job history".
std::vector<std::string> CommandsOf(const CLI::App& app) {
  std::vector<std::string> names;
  for (const CLI::App* command : app.get_subcommands({})) {
    names.push_back(command->get_name());
    for (const CLI::App* inner : command->get_subcommands({})) {
      names.push_back(command->get_name() + " " + inner->get_name());
    }
  }
  return names;
}

std::vector<std::string> OptionsOf(const CLI::App& app) {
  std::vector<std::string> names;
  for (const CLI::Option* option : app.get_options()) {
    for (const std::string& name : option->get_lnames()) names.push_back("--" + name);
  }
  return names;
}

}  // namespace

std::string ExplainUsage(const CLI::App& app, const std::string& problem) {
  std::string path = app.get_name();
  const CLI::App* level = &app;
  while (level->remaining().empty() && !level->get_subcommands().empty()) {
    level = level->get_subcommands().front();
    path += " " + level->get_name();
  }
  if (const std::vector<std::string> unknown = level->remaining(); !unknown.empty()) {
    const bool is_option = unknown[0].starts_with("-");
    const std::string word = is_option ? unknown[0].substr(0, unknown[0].find('=')) : unknown[0];
    const std::string hint =
        client::SuggestNames(word, is_option ? OptionsOf(*level) : CommandsOf(*level));
    if (!hint.empty() && word != "--") {
      return (is_option ? "there is no option " : "there is no command ") + Quoted(word) + hint;
    }
  }
  return problem + "; see '" + path + " --help'";
}

}  // namespace paramd::cli
