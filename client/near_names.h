#pragma once

#include <string>
#include <vector>

namespace paramd::client {

// Returns the end of an error message, such as "; did you mean 'run1' or 'run2'?", with the few
// `known` names that are nearest to `typed`. A name is near if it differs by a slip or two, or if
// it contains what was typed. The result is empty if none is near.
std::string SuggestNames(const std::string& typed, const std::vector<std::string>& known);

}  // namespace paramd::client
