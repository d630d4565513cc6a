#include "core/status.h"

#include <system_error>

namespace paramd {

absl::Status Annotate(const absl::Status& status, const std::string& context) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(context, ": ", status.message())};
}

absl::Status ErrnoError(const std::string& action, int number) {
  return {absl::ErrnoToStatusCode(number),
          absl::StrCat(action, ": ", std::generic_category().message(number))};
}

}  // namespace paramd
