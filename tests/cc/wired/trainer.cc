#include "tests/cc/wired/trainer.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "tests/cc/tensors.h"

namespace paramd::test {
namespace {

// A damaged spec may claim billions of groups. Sending fewer only gets the step refused.
constexpr std::uint32_t kMostGroups = 16;

// Differs between elements, tensors and values of `phase`.
std::vector<float> Wave(const Piece& piece, std::uint64_t phase) {
  std::vector<float> values(piece.count);
  for (std::uint64_t i = 0; i < piece.count; ++i) {
    values[i] = std::sin(static_cast<float>(piece.offset + i + (7 * piece.tensor) + (31 * phase)));
  }
  return values;
}

v1::ModelBuffer Counter(std::uint64_t value) {
  v1::ModelBuffer buffer;
  buffer.set_name("counter");
  buffer.set_dtype(v1::I64);
  buffer.set_data(&value, sizeof(value));
  return buffer;
}

absl::Status Await(absl::StatusOr<Event> event) {
  return event.ok() ? event->Wait() : event.status();
}

}  // namespace

v1::JobSpec SmallSpec() {
  v1::JobSpec spec =
      MakeSpec({{70, true, v1::BF16}, {50}, {30, false, v1::F16}, {9, false}, {0}}, v1::ADAM);
  spec.mutable_tensors(0)->add_aliases("tied");
  return spec;
}

WiredTrainer::WiredTrainer(WiredCluster& cluster, WiredCluster::Listener listener)
    : cluster_(cluster),
      listener_(std::move(listener)),
      peer_(cluster.Connect(std::bind_front(&WiredTrainer::Hear, this))) {}

void WiredTrainer::Hear(const v1::CoordinatorMessage& message) {
  if (listener_) listener_(message);
  if (message.has_attached()) {
    spec_ = message.attached().spec();
    shard_count_ = message.attached().shard_addresses_size();
    const Placement placement(spec_, shard_count_);
    pieces_.assign(placement.pieces().begin(), placement.pieces().end());
  }
  if (!message.has_view()) {
    if (message.id() == last_id_ || message.id() == 0) reply_ = message;
    return;
  }
  view_ = message.view();
  if (view_.wants_seen() && acknowledges_) {
    v1::TrainerMessage seen;
    seen.mutable_seen()->set_serial(view_.serial());
    Send(seen);
  }
}

absl::StatusOr<v1::CoordinatorMessage> WiredTrainer::Ask(v1::TrainerMessage request) {
  request.set_id(++last_id_);
  reply_.reset();
  Send(request);
  cluster_.Settle();
  if (!reply_) return DeadlineExceeded("no answer");
  RETURN_IF_ERROR(FromProto(reply_->error()));
  return *reply_;
}

v1::FrameHeader WiredTrainer::HeaderFor(const Piece& piece) const {
  v1::FrameHeader header;
  *header.mutable_stamp() = view_.stamp();
  header.set_dtype(v1::F32);
  v1::Range& range = *header.add_ranges();
  range.set_tensor(piece.tensor);
  range.set_offset(piece.offset);
  range.set_count(piece.count);
  return header;
}

absl::StatusOr<std::shared_ptr<transport::JobBackend>> WiredTrainer::HolderOf(const Piece& piece) {
  return cluster_.shard(piece.shard).Find(view_.stamp().job_id());
}

absl::Status WiredTrainer::Attach(const std::string& job, const v1::JobSpec& spec) {
  v1::TrainerMessage request;
  request.mutable_attach()->set_job(job);
  *request.mutable_attach()->mutable_spec() = spec;
  request.mutable_attach()->set_resume(true);
  ASSIGN_OR_RETURN(const v1::CoordinatorMessage reply, Ask(request));
  return reply.attached().creator() ? Upload() : absl::OkStatus();
}

absl::Status WiredTrainer::Upload() {
  for (const Piece& piece : pieces_) {
    ASSIGN_OR_RETURN(const auto holder, HolderOf(piece));
    RETURN_IF_ERROR(Await(holder->Write(HeaderFor(piece), Share(Wave(piece, 0)).view)));
  }
  v1::TrainerMessage request;
  *request.mutable_end_write()->add_buffers() = Counter(0);
  return Ask(request).status();
}

absl::StatusOr<v1::TrainerMessage> WiredTrainer::Scatter(std::uint32_t slot) {
  const std::uint64_t step = view_.stamp().step() + 1;
  v1::TrainerMessage request;
  v1::TrainerMessage::Finish& finish = *request.mutable_finish();
  finish.mutable_chunk_counts()->Resize(shard_count_, 0);
  for (const Piece& piece : pieces_) {
    if (!TensorOf(spec_, piece.tensor).trainable()) continue;
    v1::FrameHeader header = HeaderFor(piece);
    header.mutable_scatter()->set_slot(slot);
    header.mutable_scatter()->set_sequence(piece.tensor);
    ASSIGN_OR_RETURN(const auto holder, HolderOf(piece));
    RETURN_IF_ERROR(Await(holder->Scatter(header, Share(Wave(piece, step)))));
    ++(*finish.mutable_chunk_counts())[static_cast<int>(piece.shard)];
    finish.add_tensors(piece.tensor);
  }
  v1::Group group = Rate(0.1);
  group.set_beta1(0.9);
  group.set_beta2(0.99);
  group.set_eps(1e-8);
  for (std::uint32_t i = 0; i < std::min(spec_.group_count(), kMostGroups); ++i) {
    *finish.mutable_settings()->add_groups() = group;
  }
  finish.mutable_settings()->set_loss_scale(1);
  finish.set_attempt(view_.stamp().attempt());
  finish.set_items(1);
  finish.set_trainer_state(absl::StrCat("after step ", step));
  *finish.add_changed_buffers() = Counter(step);
  return request;
}

absl::Status WiredTrainer::Step() {
  v1::TrainerMessage claim;
  claim.mutable_claim()->set_world_size(1);
  RETURN_IF_ERROR(Ask(claim).status());
  ASSIGN_OR_RETURN(const v1::TrainerMessage finish, Scatter(/*slot=*/0));
  return Ask(finish).status();
}

absl::Status WiredTrainer::Gather(const Piece& piece, v1::Part part, std::string& bytes) {
  v1::FrameHeader header = HeaderFor(piece);
  header.mutable_gather()->set_part(part);
  ASSIGN_OR_RETURN(const auto holder, HolderOf(piece));
  ASSIGN_OR_RETURN(const transport::Readable readable, holder->Gather(header));
  RETURN_IF_ERROR(readable.ready.front().Wait());
  const View view = readable.ranges.front().view;
  bytes.append(view.KernelArgument<const char>(), view.size());
  return absl::OkStatus();
}

absl::StatusOr<JobContents> WiredTrainer::Read() {
  v1::TrainerMessage request;
  request.mutable_read_state();
  ASSIGN_OR_RETURN(v1::CoordinatorMessage reply, Ask(request));
  v1::JobState& state = *reply.mutable_state();
  JobContents contents;
  for (const v1::ModelBuffer& buffer : state.buffers()) {
    contents.model["buffer " + buffer.name()] = buffer.SerializeAsString();
  }
  state.clear_buffers();
  // The attempt and the step's time differ from run to run.
  state.clear_commit();
  if (state.has_last()) state.mutable_last()->clear_seconds();
  contents.training["state"] = state.SerializeAsString();
  for (const Piece& piece : pieces_) {
    for (const v1::Part part : {v1::WEIGHT, v1::MASTER, v1::FIRST_MOMENT, v1::SECOND_MOMENT}) {
      if (!PartDType(spec_, piece.tensor, part).ok()) continue;
      auto& half = part == v1::WEIGHT || part == v1::MASTER ? contents.model : contents.training;
      RETURN_IF_ERROR(Gather(piece, part, half[absl::StrCat(piece.tensor, "/", part)]));
    }
  }
  return contents;
}

}  // namespace paramd::test
