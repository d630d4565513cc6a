#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/security/options.h"
#include "server/security/rotating.h"

namespace grpc {
class ServerContext;
}

namespace paramd::server {

// The daemon's secrets, and who may call what. Thread-safe.
class Gate {
 public:
  // `host` is what the certificate must name.
  static absl::StatusOr<std::unique_ptr<Gate>> Open(const SecurityOptions& options,
                                                    const std::string& host);

  // Whether a call may start. `method` is "/package.Service/Method", and `authorization` the value
  // of that metadata. A method that is not known to only read needs a read-write token.
  absl::Status Admit(std::string_view method, std::string_view authorization);

  // For a stream that both kinds of token may open.
  bool MayWrite(const grpc::ServerContext& call);

  bool checks_tokens() const { return tokens_ != nullptr; }
  bool checks_certificates() const { return mutual_tls_; }
  std::optional<transport::Tls> tls();
  std::uint64_t refused_calls() const { return refused_calls_; }

 private:
  enum class Role : std::uint8_t { kNone, kReader, kWriter };

  struct Tokens {
    std::vector<std::string> writers;
    std::vector<std::string> readers;
    bool operator==(const Tokens&) const = default;
  };

  Gate() = default;

  static absl::StatusOr<Tokens> ReadBothTokenFiles(const SecurityOptions& options);
  Role RoleOf(std::string_view authorization);

  std::unique_ptr<Rotating<transport::Tls>> tls_;
  std::unique_ptr<Rotating<Tokens>> tokens_;
  bool mutual_tls_ = false;
  std::atomic<std::uint64_t> refused_calls_ = 0;
};

}  // namespace paramd::server
