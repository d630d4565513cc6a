#include "core/view.h"

#include <charconv>

#include "core/status.h"
#include "core/text.h"

namespace paramd {

absl::StatusOr<DeviceId> DeviceId::Parse(const std::string& name) {
  if (name == "cpu") return DeviceId{};
  DeviceId gpu{Kind::kCuda};
  if (name == "cuda") return gpu;
  if (const std::string_view prefix = "cuda:"; name.starts_with(prefix)) {
    const char* const end = name.data() + name.size();
    const auto [rest, error] = std::from_chars(name.data() + prefix.size(), end, gpu.index);
    if (error == std::errc() && rest == end && gpu.index >= 0) return gpu;
  }
  return InvalidArgument("the device ", Quoted(name), " is neither cpu nor cuda:N");
}

std::string DeviceId::ToString() const { return is_host() ? "cpu" : absl::StrCat("cuda:", index); }

}  // namespace paramd
