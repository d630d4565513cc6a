#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "tests/cc/simulation/model.h"
#include "tests/cc/simulation/session.h"

namespace paramd::simulation {

// A model of client/router.cc: one session's streams to the shards. Losing one ends the session.
class Router {
 public:
  Router(World& world, Process& process, Session& session,
         const v1::CoordinatorMessage::Attached& attached);

  // These end with the first refusal, or with the session.
  Task Gather(const v1::Stamp& stamp, bool in_place = false);
  Task Write(const v1::Stamp& stamp, const Tensors& weights, TensorId count = kTensors);
  Task Patch(const Batch& batch, TensorId tensor);
  const Tensors& gathered() const { return gathered_; }

  void Scatter(const Batch& batch, TensorId tensor);
  // Sends one of the latest scatters again, perhaps of an attempt that is long over.
  void Resend();
  // Ends once all that was sent is acknowledged. Scatters of a void attempt are no error.
  Task Drain();
  void CountChunks(const Batch& batch, v1::TrainerMessage::Finish& finish) const;

  void Close();

 private:
  struct Link {
    Socket* socket;
    std::vector<TensorId> tensors;
    std::uint64_t next_sequence = 0;
    std::deque<bool> awaited;  // For each unanswered frame, whether ABORTED is an error.
  };

  Link& LinkOf(TensorId tensor);
  void Send(Link& link, v1::Frame frame);
  void Receive(Link& link, const v1::Frame& reply);

  World& world_;
  Session& session_;
  std::deque<Link> links_;
  std::deque<v1::Frame> latest_scatters_;
  Tensors gathered_{};
  absl::Status refusal_;
};

}  // namespace paramd::simulation
