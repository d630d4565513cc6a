#include "tests/cc/simulation/router.h"

#include <algorithm>
#include <cstring>

#include "core/status.h"

namespace paramd::simulation {
namespace {

constexpr std::size_t kScattersKept = 6;

v1::Frame Upload(const v1::Stamp& stamp, TensorId tensor, const Values& values) {
  v1::Frame frame;
  *frame.mutable_header()->mutable_stamp() = stamp;
  frame.mutable_header()->set_dtype(v1::F32);
  AddRange(*frame.mutable_header(), tensor);
  frame.set_payload(values.data(), sizeof(values));
  return frame;
}

}  // namespace

Router::Router(World& world, Process& process, Session& session,
               const v1::CoordinatorMessage::Attached& attached)
    : world_(world), session_(session) {
  for (std::uint32_t shard = 0; const std::string& address : attached.shard_addresses()) {
    Link& link = links_.emplace_back(Link{&world.network.Dial(process, address),
                                          TensorsOn(shard++, attached.shard_addresses_size())});
    link.socket->Listen<v1::Frame>([this, &link](const v1::Frame& reply) { Receive(link, reply); },
                                   [this] { session_.End(Unavailable("lost a shard")); });
  }
}

Router::Link& Router::LinkOf(TensorId tensor) {
  return *std::ranges::find_if(
      links_, [&](const Link& link) { return std::ranges::count(link.tensors, tensor) > 0; });
}

void Router::Send(Link& link, v1::Frame frame) {
  session_.CountTransfer();
  link.awaited.push_back(!frame.header().has_scatter());
  link.socket->Send(std::move(frame));
}

void Router::Receive(Link& link, const v1::Frame& reply) {
  const absl::Status status = FromProto(reply.header().result().error());
  if (absl::IsUnavailable(status)) return session_.End(status);
  if (link.awaited.front() || !absl::IsAborted(status)) refusal_.Update(status);
  link.awaited.pop_front();
  if (reply.payload().empty()) return;
  for (const char* next = reply.payload().data(); const TensorId tensor : link.tensors) {
    std::memcpy(gathered_[tensor].data(), next, sizeof(Values));
    next += sizeof(Values);
  }
}

Task Router::Drain() {
  co_await Until([&] {
    return !session_.ended().ok() ||
           std::ranges::all_of(links_, [](const Link& link) { return link.awaited.empty(); });
  });
  CO_RETURN_IF_ERROR(session_.ended());
  co_return std::exchange(refusal_, {});
}

Task Router::Gather(const v1::Stamp& stamp, bool in_place) {
  for (Link& link : links_) {
    v1::Frame frame;
    v1::FrameHeader& header = *frame.mutable_header();
    *header.mutable_stamp() = stamp;
    header.mutable_gather()->set_in_place(in_place);
    for (const TensorId tensor : link.tensors) AddRange(header, tensor);
    Send(link, std::move(frame));
  }
  return Drain();
}

Task Router::Write(const v1::Stamp& stamp, const Tensors& weights, TensorId count) {
  for (TensorId tensor = 0; tensor < count; ++tensor) {
    v1::Frame frame = Upload(stamp, tensor, weights[tensor]);
    frame.mutable_header()->mutable_write();
    Send(LinkOf(tensor), std::move(frame));
  }
  return Drain();
}

Task Router::Patch(const Batch& batch, TensorId tensor) {
  v1::Frame frame = Upload(batch.stamp, tensor, batch.Patch());
  frame.mutable_header()->mutable_write()->set_part(v1::PATCH);
  Send(LinkOf(tensor), std::move(frame));
  return Drain();
}

void Router::Scatter(const Batch& batch, TensorId tensor) {
  Link& link = LinkOf(tensor);
  v1::Frame frame = Upload(batch.stamp, tensor, batch.Gradient());
  frame.mutable_header()->mutable_scatter()->set_slot(batch.scatter_as.value_or(batch.slot));
  frame.mutable_header()->mutable_scatter()->set_sequence(link.next_sequence++);
  latest_scatters_.push_back(frame);
  if (latest_scatters_.size() > kScattersKept) latest_scatters_.pop_front();
  Send(link, std::move(frame));
}

void Router::Resend() {
  if (latest_scatters_.empty()) return;
  world_.journal.Reach("resent chunk");
  const v1::Frame& frame = world_.dice.Pick(latest_scatters_);
  Send(LinkOf(frame.header().ranges(0).tensor()), frame);
}

void Router::CountChunks(const Batch& batch, v1::TrainerMessage::Finish& finish) const {
  for (const Link& link : links_) {
    finish.add_chunk_counts(std::ranges::count_if(batch.chunks, [&](TensorId tensor) {
      return std::ranges::count(link.tensors, tensor) > 0;
    }));
  }
}

void Router::Close() {
  for (const Link& link : links_) link.socket->Close();
}

}  // namespace paramd::simulation
