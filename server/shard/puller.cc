#include "server/shard/puller.h"

#include "core/status.h"

namespace paramd::server {

Puller::Puller(OpenSource open, std::shared_ptr<Device> device, const JobMemory& memory,
               std::function<bool()> is_abandoned)
    : open_(std::move(open)),
      device_(std::move(device)),
      memory_(memory),
      is_abandoned_(std::move(is_abandoned)) {}

absl::Status Puller::Read(const v1::Command::Source& from, const v1::Stamp& stamp, v1::Part part,
                          std::span<const std::size_t> pieces) {
  std::vector<transport::Transfer> into;
  for (const std::size_t piece : pieces) {
    into.push_back({&memory_.pieces()[piece],
                    memory_.DTypeOf(piece, part),
                    {memory_.Array(memory_.Whole(piece), part), memory_.owner()}});
  }
  return Read(from, stamp, part, into);
}

absl::Status Puller::Read(const v1::Command::Source& from, v1::Stamp stamp, v1::Part part,
                          const std::vector<transport::Transfer>& into) {
  if (into.empty()) return absl::OkStatus();
  if (!open_) return FailedPrecondition("this daemon cannot reach others");
  stamp.set_job_id(from.id());
  const std::string key = from.SerializeAsString() + stamp.epoch().SerializeAsString();
  if (std::exchange(source_key_, key) != key) HangUp();
  // A connection that has broken is no reason to give up a whole copy.
  const bool was_connected = source_ != nullptr;
  const absl::Status status = ReadOnce(from, stamp, part, into);
  return was_connected && absl::IsUnavailable(status) ? ReadOnce(from, stamp, part, into) : status;
}

absl::Status Puller::ReadOnce(const v1::Command::Source& from, const v1::Stamp& stamp,
                              v1::Part part, const std::vector<transport::Transfer>& into) {
  if (!source_) {
    const auto await = std::bind_front(&Puller::Await, this, Clock::now() + kLongestDial);
    ASSIGN_OR_RETURN(source_, open_(from, {stamp, device_, await}));
  }
  absl::Status status = Await(Clock::time_point::max(), source_->Gather(stamp, part, into));
  if (!status.ok()) HangUp();
  return status;
}

absl::Status Puller::Await(Clock::time_point deadline,
                           const transport::Completion& completion) const {
  while (!is_abandoned_()) {
    if (const auto outcome = completion.Poll(std::chrono::milliseconds(50))) return *outcome;
    if (Clock::now() > deadline) return DeadlineExceeded("it does not answer");
  }
  return absl::CancelledError("the epoch is over");
}

}  // namespace paramd::server
