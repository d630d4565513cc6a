#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <string>

#include "server/shard/shard.h"
#include "tests/cc/simulation/world.h"

namespace paramd::simulation {

// Stands in for transport/service.cc: answers trainers' frames from a real shard, in order.
class ShardService {
 public:
  ShardService(World& world, Process& process, server::Shard& shard);

  std::string address() const { return process_.name() + "/frames"; }
  bool is_alive() const { return process_.alive(); }
  bool is_reachable() const { return process_.alive() && !process_.is_cut_off(); }

  // The stamp that the shard was last told to move to.
  void set_fence(const v1::Stamp& stamp) { fence_ = stamp; }
  // Tries the frames again that were early.
  void Resume();

  // Returns once the ranges are at the version.
  absl::StatusOr<transport::Readable> Gather(const v1::FrameHeader& header);

 private:
  struct Stream {
    Socket* socket;
    std::deque<v1::Frame> frames;  // Unanswered.
    bool sending = false;
  };

  void Accept(Socket& socket);
  void PlantBug(v1::FrameHeader& header);
  void Serve(Stream& stream);
  absl::Status Upload(const v1::Frame& frame);
  void Reply(Stream& stream, const absl::StatusOr<transport::Readable>& result);
  bool IsStale(const v1::FrameHeader& header) const;

  World& world_;
  Process& process_;
  server::Shard& shard_;
  std::list<Stream> streams_;
  v1::Stamp fence_;
  std::uint64_t frame_count_ = 0;
};

}  // namespace paramd::simulation
