// Streams as gRPC gives them: a message may be late, but is lost only with all that follow it.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "google/protobuf/message.h"
#include "tests/cc/simulation/journal.h"
#include "tests/cc/simulation/timeline.h"

namespace paramd::simulation {

class Network;

// One end of a stream. Its callbacks run as actions of its process.
class Socket {
 public:
  Socket(Network& network, Process& process) : network_(network), process_(process) {}

  // `on_end` is the last callback, unless this end closes first.
  template <typename Message>
  void Listen(std::function<void(const Message&)> on_message, Action on_end) {
    on_message_ = [on_message = std::move(on_message)](const google::protobuf::Message& message) {
      on_message(static_cast<const Message&>(message));
    };
    on_end_ = std::move(on_end);
  }

  template <typename Message>
  void Send(Message message) {
    if (open_) peer_->Deliver(std::make_shared<Message>(std::move(message)));
  }

  // The other end learns of it after all that was sent.
  void Close();
  bool open() const { return open_; }

 private:
  friend class Network;

  void Deliver(std::shared_ptr<const google::protobuf::Message> message);
  void InOrder(Action arrival);
  void End();

  Network& network_;
  Process& process_;
  Socket* peer_ = nullptr;
  bool open_ = true;
  bool broken_ = false;
  Duration last_arrival_{};
  std::function<void(const google::protobuf::Message&)> on_message_;
  Action on_end_;
};

class Network {
 public:
  using Acceptor = std::function<void(Socket&)>;

  Network(Timeline& timeline, Dice& dice, Journal& journal)
      : timeline_(timeline), dice_(dice), journal_(journal) {}

  void Serve(const std::string& address, Process& server, Acceptor accept);
  // The stream ends at once if no live process serves the address.
  Socket& Dial(Process& client, const std::string& address);

  // Loses what is in flight on some stream. Each end notices in its own time.
  void BreakOne();
  // Does the same to every stream between that process and those that `is_peer` selects.
  void BreakBetween(const Process& process, const std::function<bool(const Process&)>& is_peer);
  // From now on no message is late, and a process that exits closes its streams in order.
  void Calm() { calm_ = true; }

 private:
  friend class Socket;

  struct Server {
    Process* process;
    Acceptor accept;
  };

  Socket& NewSocket(Process& process);
  void Break(Socket& socket);
  Duration Latency();

  Timeline& timeline_;
  Dice& dice_;
  Journal& journal_;
  bool calm_ = false;
  std::map<std::string, Server> servers_;
  std::deque<Socket> sockets_;
};

}  // namespace paramd::simulation
