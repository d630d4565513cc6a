#include "transport/kind.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::transport {

absl::StatusOr<Kind> ParseKind(const std::string& name) {
  const auto* found = std::ranges::find(kKindNames, name);
  if (found != kKindNames.end()) return static_cast<Kind>(found - kKindNames.begin());
  return InvalidArgument("there is no transport ", Quoted(name), ", only ",
                         absl::StrJoin(kKindNames, ", "));
}

}  // namespace paramd::transport
