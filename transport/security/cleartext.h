// Where a caller without TLS may connect.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace paramd::transport {

// Returns the HOST:PORT to dial for `address`. On loopback, that is the numeric address whose
// listener was checked.
//
// A token may go only to loopback. Without a token, a listener on loopback must be this user's or
// root's, since any user could have taken the port. UNAVAILABLE is worth another try.
absl::StatusOr<std::string> CleartextTarget(const std::string& address, bool has_token);

}  // namespace paramd::transport
