#pragma once

#include <deque>
#include <string>

#include "tests/cc/simulation/router.h"
#include "tests/cc/simulation/session.h"

namespace paramd::simulation {

// A process that attaches to the job, creating it if need be, and rejoins after an outage. Any
// other error ends it. Only its I/O is modelled: the client library's own Recovery makes its
// decisions.
class Client {
 public:
  Client(World& world, std::string name, bool trains, std::uint32_t rank = 0);
  virtual ~Client() = default;

  Process& process() { return process_; }
  // Makes the client detach at its next chance, even in mid-step.
  void AskToLeave() { leaving_ = true; }

 protected:
  // The client's program, from the start of a session. The process exits when it succeeds.
  virtual Task Work() = 0;

  Task Sleep(Duration least, Duration most);
  Session& session() { return sessions_.back(); }
  Router& router() { return routers_.back(); }
  const v1::JobView& view() { return session().view(); }
  bool leaving() const { return leaving_; }

  World& world_;
  client::Recovery recovery_;

 private:
  Task Live();
  Task Join();
  Task Create();

  Process process_;
  v1::TrainerMessage attach_;
  bool leaving_ = false;
  std::deque<Session> sessions_;
  std::deque<Router> routers_;
  absl::Status outage_;  // What ended the last session that was joined.
  Task life_;
};

}  // namespace paramd::simulation
