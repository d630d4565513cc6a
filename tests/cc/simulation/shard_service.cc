#include "tests/cc/simulation/shard_service.h"

#include <span>

#include "core/status.h"

namespace paramd::simulation {

using namespace std::chrono_literals;

ShardService::ShardService(World& world, Process& process, server::Shard& shard)
    : world_(world), process_(process), shard_(shard) {
  world.services[address()] = this;
  world.network.Serve(address(), process, [this](Socket& socket) { Accept(socket); });
}

void ShardService::Accept(Socket& socket) {
  Stream& stream = streams_.emplace_back(Stream{&socket});
  socket.Listen<v1::Frame>(
      [this, &stream](const v1::Frame& frame) {
        PlantBug(*stream.frames.emplace_back(frame).mutable_header());
        Serve(stream);
      },
      [] {});
}

bool ShardService::IsStale(const v1::FrameHeader& header) const {
  const v1::Stamp& stamp = header.stamp();
  if (stamp.job_id() != fence_.job_id()) return false;
  return header.has_scatter() ? stamp.attempt() < fence_.attempt()
                              : stamp.version() < fence_.version();
}

void ShardService::PlantBug(v1::FrameHeader& header) {
  if (world_.bug == PlantedBug::kNoDeduplication && header.has_scatter()) {
    header.mutable_scatter()->set_sequence(++frame_count_);
  }
  if (world_.bug == PlantedBug::kNoFencing && IsStale(header)) {
    *header.mutable_stamp() = fence_;
  }
}

void ShardService::Resume() {
  for (Stream& stream : streams_) Serve(stream);
}

void ShardService::Serve(Stream& stream) {
  while (!stream.sending && !stream.frames.empty()) {
    const v1::Frame& frame = stream.frames.front();
    absl::StatusOr<transport::Readable> result = transport::Readable();
    if (frame.header().has_gather()) {
      result = Gather(frame.header());
    } else if (const absl::Status uploaded = Upload(frame); !uploaded.ok()) {
      result = uploaded;
    }
    if (result.status().code() == transport::kEarly) return world_.journal.Reach("early frame");
    if (result.ok() && !result->ranges.empty() && world_.Mishap(8)) {
      // The ranges are only borrowed, so an update may change them before they are out.
      stream.sending = true;
      return process_.After(world_.dice.Between(0ms, 200ms), [this, &stream, result] {
        stream.sending = false;
        Reply(stream, result);
        Serve(stream);
      });
    }
    Reply(stream, result);
  }
}

absl::StatusOr<transport::Readable> ShardService::Gather(const v1::FrameHeader& header) {
  ASSIGN_OR_RETURN(const auto job, shard_.Find(header.stamp().job_id()));
  ASSIGN_OR_RETURN(transport::Readable readable, job->Gather(header));
  for (const Event& event : readable.ready) RETURN_IF_ERROR(event.Wait());
  if (header.gather().in_place()) readable.ranges.clear();
  return readable;
}

absl::Status ShardService::Upload(const v1::Frame& frame) {
  const v1::FrameHeader& header = frame.header();
  ASSIGN_OR_RETURN(const auto job, shard_.Find(header.stamp().job_id()));
  const View payload = View::OfHost(std::span(frame.payload()));
  const absl::StatusOr<Event> consumed =
      header.has_scatter() ? job->Scatter(header, {payload}) : job->Write(header, payload);
  if (IsStale(header)) {
    world_.journal.Reach("stale frame");
    world_.journal.Expect(Invariant::kFencing, !consumed.ok(), "shard ", shard_.index(),
                          " took a frame of attempt ", header.stamp().attempt(), " in attempt ",
                          fence_.attempt());
  }
  return consumed.ok() ? consumed->Wait() : consumed.status();
}

void ShardService::Reply(Stream& stream, const absl::StatusOr<transport::Readable>& result) {
  v1::Frame reply;
  if (result.ok()) {
    for (const Buffer& range : result->ranges) {
      reply.mutable_payload()->append(range.view.KernelArgument<const char>(), range.view.size());
    }
  } else {
    *reply.mutable_header()->mutable_result()->mutable_error() = ToProto(result.status());
  }
  stream.frames.pop_front();
  stream.socket->Send(std::move(reply));
}

}  // namespace paramd::simulation
