#pragma once

#include <string>

#include "client/connection.h"

namespace paramd::client {

// Checks a job that may be left over from another run. Fails with ALREADY_EXISTS unless the job has
// every value that `origin` has. It reads one tensor at a time.
absl::Status CheckHoldsOrigin(Connection& connection, const std::string& job, const Origin& origin);

}  // namespace paramd::client
