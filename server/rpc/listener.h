#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "core/unique_fd.h"

namespace paramd::server {

// Accepts TCP connections, and closes those for which the daemon has no room. gRPC's own listener
// would stop for good at the first lack of descriptors, and cannot say who has connected.
class Listener {
 public:
  // Takes ownership of a non-blocking socket. It is called on the listener's thread.
  using Handler = std::function<void(int connection)>;

  // Listens at every address of HOST:PORT that this machine has.
  static absl::StatusOr<std::unique_ptr<Listener>> Open(const std::string& address);
  ~Listener();

  int port() const { return port_; }
  void Start(Handler handler);

 private:
  Listener() = default;

  void Run(const Handler& handler) const;

  std::vector<UniqueFd> sockets_;
  int port_ = 0;
  UniqueFd stop_;  // Readable when the thread should end.
  std::thread thread_;
};

absl::Status CannotListen(const std::string& address);

}  // namespace paramd::server
