// How one copy of a shard reads from another: a standby from its primary, or a new primary from the
// standby.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "paramd/v1/control.pb.h"
#include "server/shard/job_memory.h"
#include "transport/link.h"

namespace paramd::server {

// How long one daemon tries to connect to another.
inline constexpr std::chrono::seconds kLongestDial(5);

// A connection to a copy on another daemon.
class Source {
 public:
  // No memory is written once this has returned.
  virtual ~Source() = default;
  virtual transport::Completion Gather(const v1::Stamp& stamp, v1::Part part,
                                       std::vector<transport::Transfer> into) = 0;
};

using OpenSource = std::function<absl::StatusOr<std::unique_ptr<Source>>(
    const v1::Command::Source& source, transport::Caller caller)>;

// Not thread-safe.
class Puller {
 public:
  // A read ends early once `is_abandoned` returns true. `memory` must outlive this.
  Puller(OpenSource open, std::shared_ptr<Device> device, const JobMemory& memory,
         std::function<bool()> is_abandoned);

  // Reads one part of those pieces into the memory, on which no work may be queued.
  absl::Status Read(const v1::Command::Source& from, const v1::Stamp& stamp, v1::Part part,
                    std::span<const std::size_t> pieces);
  absl::Status Read(const v1::Command::Source& from, v1::Stamp stamp, v1::Part part,
                    const std::vector<transport::Transfer>& into);

  // Closes the connection, which is otherwise kept for the next read.
  void HangUp() { source_.reset(); }

 private:
  using Clock = std::chrono::steady_clock;

  absl::Status ReadOnce(const v1::Command::Source& from, const v1::Stamp& stamp, v1::Part part,
                        const std::vector<transport::Transfer>& into);
  absl::Status Await(Clock::time_point deadline, const transport::Completion& completion) const;

  const OpenSource open_;
  const std::shared_ptr<Device> device_;
  const JobMemory& memory_;
  const std::function<bool()> is_abandoned_;
  std::unique_ptr<Source> source_;
  std::string source_key_;
};

}  // namespace paramd::server
