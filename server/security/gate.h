#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "server/security/options.h"
#include "server/security/rotating.h"
#include "transport/security/credentials.h"

namespace grpc {
class ServerContextBase;
}

namespace paramd::server {

// The daemon's secrets, and who may call what. Thread-safe.
class Gate {
 public:
  enum class Role : std::uint8_t { kNone, kReader, kWriter };

  // Tracks whether an open call's token is still good.
  class Pass {
   public:
    // Becomes true a few seconds after the token has lost the rights that the call began with.
    bool revoked() const { return revoked_; }

   private:
    friend class Gate;

    std::atomic<bool> revoked_ = false;
    std::function<void()> on_revoked_;
    Role role_ = Role::kNone;
    // The gate's mutex guards these two.
    std::string authorization_;
    std::chrono::steady_clock::time_point last_valid_;
  };

  // The daemon's certificate must name `host`.
  static absl::StatusOr<std::unique_ptr<Gate>> Open(const SecurityOptions& options,
                                                    const std::string& host);

  // Whether the daemon admits only its own user, and the socket's other end belongs to another. A
  // connection whose user the kernel cannot tell counts as a stranger's.
  bool IsStranger(int connection) const;

  // Checks that a call may start. `method` is "/package.Service/Method", and the other arguments
  // are the values of kAuthorizationKey and kCallerKey. A method needs a read-write token unless it
  // is listed as only reading.
  absl::Status Admit(std::string_view method, std::string_view authorization,
                     std::string_view caller);

  // Keeps checking the call's token while the result lives. `on_revoked` is called at most once,
  // on the gate's thread, and perhaps just after the result is gone.
  std::shared_ptr<const Pass> Watch(const grpc::ServerContextBase& call,
                                    std::function<void()> on_revoked = nullptr);

  // Whether the call has a read-write token. Streams that any token may open use this.
  bool MayWrite(const grpc::ServerContextBase& call);
  void CountRefusal() { ++refused_calls_; }

  // Returns the credentials with which this daemon calls another. The gate must outlive them.
  transport::Credentials OwnCredentials();

  bool checks_tokens() const { return writers_ != nullptr; }
  bool checks_certificates() const { return options_.mutual_tls; }
  std::optional<transport::Tls> tls();
  std::uint64_t refused_calls() const { return refused_calls_; }

 private:
  using Tokens = std::vector<std::string>;

  // The tokens that are in force at one moment.
  struct Accepted {
    Tokens writers;
    Tokens readers;

    Role RoleOf(std::string_view authorization) const;
  };

  Gate() = default;

  absl::Status OpenTokens(const SecurityOptions& options);
  Accepted ReadAccepted();
  Role RoleOf(std::string_view authorization);
  void Renew(std::string_view caller, std::string_view authorization, Role role);
  void RevokeLapsed();

  SecurityOptions options_;
  std::unique_ptr<Rotating<transport::Tls>> tls_;
  // The two files are read separately, so that a fault in one cannot keep a token of the other
  // valid.
  std::unique_ptr<Rotating<Tokens>> writers_;
  std::unique_ptr<Rotating<Tokens>> readers_;
  std::atomic<std::uint64_t> refused_calls_ = 0;

  Mutex mutex_;
  std::multimap<std::string, std::weak_ptr<Pass>, std::less<>> passes_
      ABSL_GUARDED_BY(mutex_);  // By caller.
  std::jthread revoker_;
};

}  // namespace paramd::server
