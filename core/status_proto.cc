// The part of status.h that is not in paramd::base.
#include "core/status.h"
#include "paramd/v1/job.pb.h"

namespace paramd {

v1::Error ToProto(const absl::Status& status) {
  v1::Error error;
  error.set_code(static_cast<int>(status.code()));
  error.set_message(std::string(status.message()));
  return error;
}

absl::Status FromProto(const v1::Error& error) {
  return {static_cast<absl::StatusCode>(error.code()), error.message()};
}

}  // namespace paramd
