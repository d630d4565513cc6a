// Early returns for absl::Status, and its form on the wire.
#pragma once

#include <cerrno>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "core/check.h"

#define RETURN_IF_ERROR(expression)                                       \
  do {                                                                    \
    if (absl::Status paramd_status = (expression); !paramd_status.ok()) { \
      return paramd_status;                                               \
    }                                                                     \
  } while (false)

#define PARAMD_PASTE_TOKENS(a, b) a##b
#define PARAMD_PASTE(a, b) PARAMD_PASTE_TOKENS(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define PARAMD_ASSIGN_OR_RETURN(result, target, expression) \
  auto result = (expression);                               \
  if (!result.ok()) return result.status();                 \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define ASSIGN_OR_RETURN(target, expression) \
  PARAMD_ASSIGN_OR_RETURN(PARAMD_PASTE(paramd_result_, __LINE__), target, expression)

namespace paramd {

namespace v1 {
class Error;
}

// Errors whose message is the concatenation of `parts`.
template <typename... Parts>
absl::Status Aborted(const Parts&... parts) {
  return absl::AbortedError(absl::StrCat(parts...));
}
template <typename... Parts>
absl::Status AlreadyExists(const Parts&... parts) {
  return absl::AlreadyExistsError(absl::StrCat(parts...));
}
template <typename... Parts>
absl::Status DataLoss(const Parts&... parts) {
  return absl::DataLossError(absl::StrCat(parts...));
}
template <typename... Parts>
absl::Status DeadlineExceeded(const Parts&... parts) {
  return absl::DeadlineExceededError(absl::StrCat(parts...));
}
template <typename... Parts>
absl::Status FailedPrecondition(const Parts&... parts) {
  return absl::FailedPreconditionError(absl::StrCat(parts...));
}
template <typename... Parts>
absl::Status InvalidArgument(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}
template <typename... Parts>
absl::Status NotFound(const Parts&... parts) {
  return absl::NotFoundError(absl::StrCat(parts...));
}
template <typename... Parts>
absl::Status PermissionDenied(const Parts&... parts) {
  return absl::PermissionDeniedError(absl::StrCat(parts...));
}
template <typename... Parts>
absl::Status ResourceExhausted(const Parts&... parts) {
  return absl::ResourceExhaustedError(absl::StrCat(parts...));
}
template <typename... Parts>
absl::Status Unavailable(const Parts&... parts) {
  return absl::UnavailableError(absl::StrCat(parts...));
}

// Returns "<context>: <message>" with the same code. OK stays OK.
absl::Status Annotate(const absl::Status& status, const std::string& context);

// Returns "<action>: <text of errno>". Call it straight after the failed system call.
absl::Status ErrnoError(const std::string& action, int number = errno);

v1::Error ToProto(const absl::Status& status);
absl::Status FromProto(const v1::Error& error);

}  // namespace paramd
