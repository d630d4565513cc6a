// The variables and files that configure AWS's tools. They are read anew at each call.
#pragma once

#include <map>
#include <string>

namespace paramd::s3 {

// Returns an empty string if it is not set. White space around the value, as a Secret made from a
// file has, is left out.
std::string Variable(const std::string& name);

// Returns the settings of $AWS_PROFILE, or else of the default profile, from AWS's `config` and
// `credentials` files.
std::map<std::string, std::string> ReadProfile();

}  // namespace paramd::s3
