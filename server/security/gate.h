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
#include "transport/security/credentials.h"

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
  void CountRefusal() { ++refused_calls_; }

  // With which this daemon calls another. The gate outlives them.
  transport::Credentials OwnCredentials();

  bool checks_tokens() const { return writers_ != nullptr; }
  bool checks_certificates() const { return mutual_tls_; }
  std::optional<transport::Tls> tls();
  std::uint64_t refused_calls() const { return refused_calls_; }

 private:
  enum class Role : std::uint8_t { kNone, kReader, kWriter };

  using Tokens = std::vector<std::string>;

  Gate() = default;

  absl::Status OpenTokens(const SecurityOptions& options);
  Role RoleOf(std::string_view authorization);

  std::unique_ptr<Rotating<transport::Tls>> tls_;
  // Apart, so that a fault in one file cannot keep a token of the other alive.
  std::unique_ptr<Rotating<Tokens>> writers_;
  std::unique_ptr<Rotating<Tokens>> readers_;
  bool mutual_tls_ = false;
  std::atomic<std::uint64_t> refused_calls_ = 0;
};

}  // namespace paramd::server
