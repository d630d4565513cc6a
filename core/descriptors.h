// Passes file descriptors over a Unix socket that keeps the bounds of messages.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "core/unique_fd.h"

namespace paramd {

inline constexpr std::size_t kMostDescriptors = 8;  // In one message.

// `bytes` must not be empty.
absl::Status SendWithDescriptors(int socket, std::span<const std::byte> bytes,
                                 std::span<const int> fds);

// Fills `bytes` from the next message. Fails with UNAVAILABLE if the other end has closed.
absl::StatusOr<std::vector<UniqueFd>> ReceiveWithDescriptors(int socket,
                                                             std::span<std::byte> bytes);

}  // namespace paramd
