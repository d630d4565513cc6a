// Passes file descriptors from a shard to a trainer on the same host.
//
// The shard names a one-time Unix socket, and a token, on the trainer's gRPC stream. The trainer
// connects and sends the token; the shard sends the descriptors to the connection that has it. The
// stream orders these steps, so none of them blocks.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/unique_fd.h"

namespace paramd::transport {

// The shard's side.
class Offer {
 public:
  // Without a `directory`, the socket is abstract, and so visible in only one network namespace. A
  // `directory` must be an absolute path that the trainer has too.
  static absl::StatusOr<Offer> Make(const std::filesystem::path& directory);

  const std::string& socket_name() const { return socket_name_; }
  const std::string& token() const { return token_; }

  // Call once the trainer says that it has connected.
  absl::Status Send(std::span<const int> fds) const;

 private:
  Offer() = default;

  UniqueFd listener_;
  std::string socket_name_;
  std::string token_;
  std::shared_ptr<void> socket_file_;  // Removes the socket's file when it is destroyed.
};

// The trainer's side. Fails unless the shard is on this host, and its socket is reachable.
absl::StatusOr<UniqueFd> ConnectToOffer(const std::string& socket_name, const std::string& token);

// Call once the shard says that it has sent the descriptors.
absl::StatusOr<std::vector<UniqueFd>> ReceiveDescriptors(const UniqueFd& connection,
                                                         std::size_t count);

}  // namespace paramd::transport
