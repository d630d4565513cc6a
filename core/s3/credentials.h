// Finds AWS credentials where AWS's own tools do. docs/s3.md lists the places.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace paramd::s3 {

struct Credentials {
  std::string key_id;
  std::string secret;
  std::string token;  // Only temporary credentials have one.
  absl::Time expiry = absl::InfiniteFuture();
};

// Those that a service has issued are kept until shortly before they expire. Fails with UNAVAILABLE
// if another try may succeed. Thread-safe.
absl::StatusOr<Credentials> FindCredentials();

// Drops those that are kept, for when S3 says that they have expired.
void ForgetCredentials();

}  // namespace paramd::s3
