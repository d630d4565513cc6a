#pragma once

#include <deque>
#include <optional>
#include <string>

#include "tests/cc/simulation/router.h"
#include "tests/cc/simulation/session.h"

namespace paramd::simulation {

// A model of client/attachment.cc: a process that attaches to the job, creating it if need be, and
// rejoins after an outage. Any other error ends it.
class Client {
 public:
  Client(World& world, std::string name, bool trains);
  virtual ~Client() = default;

  Process& process() { return process_; }
  // It detaches at its next chance, even in mid-step.
  void AskToLeave() { leaving_ = true; }

 protected:
  // The program, from the start of a session. The process exits once it ends well.
  virtual Task Work() = 0;

  Task Sleep(Duration least, Duration most);
  Session& session() { return sessions_.back(); }
  Router& router() { return routers_.back(); }
  const v1::JobView& view() { return session().view(); }
  bool leaving() const { return leaving_; }

  World& world_;

 private:
  Task Live();
  Task Join();
  Task Create();

  Process process_;
  v1::TrainerMessage attach_;
  bool leaving_ = false;
  std::deque<Session> sessions_;
  std::deque<Router> routers_;
  std::optional<v1::JobView> last_view_;  // Of the last session that was joined.
  Task life_;
};

}  // namespace paramd::simulation
