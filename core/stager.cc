#include "core/stager.h"

#include <algorithm>

#include "core/status.h"

namespace paramd {

absl::Status Stager::Read(View memory, Visit consume) {
  if (memory.on_host()) return consume(0, memory.HostBytes());
  return ForEachPart(memory, [&](std::uint64_t offset, View part, View staged) {
    RETURN_IF_ERROR(CopyNow(*stream_, staged, part));
    return consume(offset, staged.HostBytes());
  });
}

absl::Status Stager::Write(View memory, Visit produce) {
  if (memory.on_host()) return produce(0, memory.HostBytes());
  return ForEachPart(memory, [&](std::uint64_t offset, View part, View staged) {
    RETURN_IF_ERROR(produce(offset, staged.HostBytes()));
    return CopyNow(*stream_, part, staged);
  });
}

absl::Status Stager::ForEachPart(View memory,
                                 absl::FunctionRef<absl::Status(std::uint64_t, View, View)> move) {
  if (device_ == nullptr) return InvalidArgument("the memory is not the host's");
  if (!stream_) {
    ASSIGN_OR_RETURN(staging_, device_->AllocateStaging(kBytes));
    stream_ = device_->NewStream();
  }
  for (std::size_t offset = 0; offset < memory.size(); offset += kBytes) {
    const std::size_t bytes = std::min(kBytes, memory.size() - offset);
    RETURN_IF_ERROR(move(offset, memory.Slice(offset, bytes), staging_.view.Slice(0, bytes)));
  }
  return absl::OkStatus();
}

}  // namespace paramd
