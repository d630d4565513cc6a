// The Unix socket in a data directory on which its keeper listens, and what is said over it.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "server/keeper/keeper.h"

namespace paramd::server {

struct KeeperMessage {
  enum class Kind : std::uint8_t {
    kHold,        // Carries the descriptors of one copy, in either direction.
    kRelease,     // The keeper closes those of one copy.
    kReleaseAll,  // The daemon has another keeper now.
    kList,        // The keeper answers with a kHold for each copy, and then with a kList.
  };

  Kind kind = Kind::kList;
  std::uint64_t id = 0;
  std::vector<UniqueFd> fds;
};

absl::Status SendKeeperMessage(const UniqueFd& connection, KeeperMessage::Kind kind,
                               std::uint64_t id = 0, std::span<const int> fds = {});
// Fails with UNAVAILABLE once the other end is gone, and all that it sent has been read.
absl::StatusOr<KeeperMessage> ReceiveKeeperMessage(const UniqueFd& connection);

// Only processes of one user can connect to one another. Thread-safe.
class KeeperSocket {
 public:
  static absl::StatusOr<KeeperSocket> In(const std::filesystem::path& data_dir);
  static std::filesystem::path PathIn(const std::filesystem::path& data_dir);

  // Replaces any earlier socket.
  absl::StatusOr<UniqueFd> Listen() const;
  static absl::StatusOr<UniqueFd> Accept(const UniqueFd& listener);
  // Fails with NOT_FOUND if no keeper listens.
  absl::StatusOr<UniqueFd> Connect() const;
  void Remove() const;

  // Changes when the socket is replaced. Returns nothing if there is none.
  std::optional<ino_t> Identity() const;

 private:
  KeeperSocket() = default;

  // Goes through the directory's descriptor, since a socket's path has at most 107 bytes.
  std::string ShortPath(const std::string& name) const;

  UniqueFd directory_;
};

}  // namespace paramd::server
