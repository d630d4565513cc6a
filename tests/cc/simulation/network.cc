#include "tests/cc/simulation/network.h"

#include <algorithm>
#include <vector>

namespace paramd::simulation {

using namespace std::chrono_literals;

void Socket::Deliver(std::shared_ptr<const google::protobuf::Message> message) {
  InOrder([this, message = std::move(message)] {
    if (network_.journal_.tracing()) {
      network_.journal_.Trace(peer_->process_.name(), " > ", process_.name(), ": ",
                              message->ShortDebugString());
    }
    on_message_(*message);
  });
}

void Socket::InOrder(Action arrival) {
  const Duration now = network_.timeline_.now();
  last_arrival_ = std::max(last_arrival_, now + network_.Latency());
  process_.After(last_arrival_ - now, [this, arrival = std::move(arrival)] {
    if (open_ && !broken_) arrival();
  });
}

void Socket::Close() {
  if (std::exchange(open_, false)) peer_->InOrder([peer = peer_] { peer->End(); });
}

void Socket::End() {
  if (!std::exchange(open_, false)) return;
  network_.journal_.Trace(peer_->process_.name(), " > ", process_.name(), " ends");
  on_end_();
}

void Network::Serve(const std::string& address, Process& server, Acceptor accept) {
  servers_[address] = {&server, std::move(accept)};
}

Socket& Network::NewSocket(Process& process) {
  Socket& socket = sockets_.emplace_back(*this, process);
  process.AtExit([this, &socket] {
    if (socket.open_ && !calm_ && dice_.OneIn(3)) Break(socket);
    socket.Close();
  });
  return socket;
}

Socket& Network::Dial(Process& client, const std::string& address) {
  const Server& server = servers_.at(address);
  Socket& near = NewSocket(client);
  Socket& far = NewSocket(*server.process);
  near.peer_ = &far;
  far.peer_ = &near;
  if (server.process->alive()) {
    server.accept(far);
  } else {
    far.Close();
  }
  return near;
}

void Network::BreakOne() {
  std::vector<Socket*> whole;
  for (Socket& socket : sockets_) {
    if (socket.open_ && !socket.broken_) whole.push_back(&socket);
  }
  if (whole.empty()) return;
  Socket& socket = *dice_.Pick(whole);
  journal_.Reach("broken stream", socket.process_.name(), " - ", socket.peer_->process_.name());
  Break(socket);
}

void Network::BreakBetween(const Process& process,
                           const std::function<bool(const Process&)>& is_peer) {
  for (Socket& socket : sockets_) {
    if (&socket.process_ != &process || !socket.open_ || socket.broken_) continue;
    if (is_peer(socket.peer_->process_)) Break(socket);
  }
}

void Network::Break(Socket& socket) {
  for (Socket* end : {&socket, socket.peer_}) {
    end->broken_ = true;
    const Duration unaware = dice_.Between(0ms, dice_.OneIn(2) ? 20ms : 1000ms);
    end->process_.After(unaware, [end] { end->End(); });
  }
}

Duration Network::Latency() {
  if (calm_ || !dice_.OneIn(40)) return dice_.Between(100us, 5ms);
  journal_.Reach("late message");
  return dice_.Between(5ms, 300ms);
}

}  // namespace paramd::simulation
