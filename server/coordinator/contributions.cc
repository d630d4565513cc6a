#include "server/coordinator/contributions.h"

#include <algorithm>
#include <set>

#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::server {
namespace {

Orders WithChunkCounts(const Job& job, const Contributions& contributions,
                       const v1::Command& command) {
  const Attempt& attempt = job.attempt;
  Orders orders = job.copies.ToPrimaries(command);
  for (int shard = 0; auto& [member, own] : orders) {
    v1::Command::Seal& seal =
        own.has_seal() ? *own.mutable_seal() : *own.mutable_settle()->mutable_sums();
    auto& counts = *seal.mutable_chunk_counts();
    counts.Resize(static_cast<int>(job.world_size + attempt.extra_numbers), 0);
    for (const auto& [index, finish] : contributions) {
      const auto moved = attempt.scatter_as.find(index);
      const std::uint32_t number = moved == attempt.scatter_as.end() ? index : moved->second;
      counts[static_cast<int>(number)] = finish->chunk_counts(shard);
    }
    ++shard;
  }
  return orders;
}

}  // namespace

Contributions ContributionsTo(const Attempt& attempt) {
  Contributions contributions;
  for (const auto& [index, slot] : attempt.finished) contributions[index] = &slot.finish;
  for (const auto& [rank, arrival] : attempt.arrivals) contributions[rank] = &arrival.meet.so_far();
  return contributions;
}

absl::Status ValidateContribution(const Job& job, const v1::TrainerMessage::Finish& finish) {
  if (finish.items() > kMaxSlotItems) {
    return InvalidArgument("a slot has at most ", kMaxSlotItems, " items, not ", finish.items());
  }
  if (std::cmp_not_equal(finish.chunk_counts_size(), job.cluster.size)) {
    return InvalidArgument("there must be one chunk count for each of the ", job.cluster.size,
                           " shards");
  }
  for (const TensorId tensor : finish.tensors()) {
    RETURN_IF_ERROR(PartDType(job.spec, tensor, v1::WEIGHT).status());
    if (!TensorOf(job.spec, tensor).trainable()) {
      return InvalidArgument(Quoted(TensorOf(job.spec, tensor).name()), " is frozen");
    }
  }
  for (const v1::Draft& draft : finish.drafts()) RETURN_IF_ERROR(ValidateDraft(job.spec, draft));
  return ValidateEdits(job.spec, finish.edits());
}

absl::Status CheckSameEdits(const Job& job, const Contributions& contributions) {
  const auto& [first_rank, first] = *contributions.begin();
  for (const auto& [rank, other] : contributions) {
    const auto [a, b] = std::ranges::mismatch(
        first->edits(), other->edits(), [](const v1::GradientEdit& x, const v1::GradientEdit& y) {
          return x.SerializeAsString() == y.SerializeAsString();
        });
    TensorId tensor = kMaxTensors;
    if (a != first->edits().end()) tensor = a->tensor();
    if (b != other->edits().end()) tensor = std::min(tensor, b->tensor());
    if (tensor == kMaxTensors) continue;
    return FailedPrecondition(
        "the trainers disagree: ranks ", first_rank, " and ", rank,
        " have not done the same to the gradient of ", Quoted(TensorOf(job.spec, tensor).name()),
        ", which they share; clip, scale or clear it alike on every rank, and clip only parameters "
        "that an optimizer has, since no other gradient is averaged");
  }
  return absl::OkStatus();
}

std::uint64_t ItemsOf(const Contributions& contributions) {
  std::uint64_t items = 0;
  for (const auto& [index, finish] : contributions) items += finish->items();
  return items;
}

v1::Command::Seal SealFor(const Contributions& contributions, const GradientEdits& edits) {
  std::vector<bool> has_gradient;
  std::set<std::pair<TensorId, std::uint64_t>> drafts;
  for (const auto& [index, finish] : contributions) {
    for (const TensorId tensor : finish->tensors()) {
      if (tensor >= has_gradient.size()) has_gradient.resize(tensor + 1);
      has_gradient[tensor] = true;
    }
    for (const v1::Draft& draft : finish->drafts()) {
      drafts.emplace(draft.tensor(), draft.state_bytes());
    }
  }
  v1::Command::Seal seal;
  *seal.mutable_edits() = edits;
  for (const v1::GradientEdit& edit : edits) {
    if (edit.drops() && edit.tensor() < has_gradient.size()) has_gradient[edit.tensor()] = false;
  }
  for (TensorId tensor = 0; tensor < has_gradient.size(); ++tensor) {
    if (has_gradient[tensor]) seal.add_tensors(tensor);
  }
  for (const auto& [tensor, state_bytes] : drafts) {
    v1::Draft& draft = *seal.add_drafts();
    draft.set_tensor(tensor);
    draft.set_state_bytes(state_bytes);
  }
  return seal;
}

Task AskPrimariesToCheck(Job& job, v1::Command command, Answers* answers) {
  const Contributions contributions = ContributionsTo(job.attempt);
  Orders orders = WithChunkCounts(job, contributions, command);
  const bool is_relayed =
      !command.seal().drafts_only() &&
      std::ranges::any_of(contributions, [](const auto& each) { return each.second->relayed(); });
  if (is_relayed) {
    v1::Command flush = job.NewCommand();
    flush.mutable_flush();
    Task flushing = job.cluster.Ask(job.name, job.copies.ToPrimaries(flush));
    if (const absl::Status status = co_await flushing; !status.ok()) {
      co_return Aborted(status.message());
    }
    if (job.view.stamp().attempt() != command.stamp().attempt()) co_return absl::OkStatus();
  }
  Task check = job.cluster.Ask(job.name, std::move(orders), answers);
  const absl::Status status = co_await check;
  if (!absl::IsDataLoss(status)) co_return status;
  // In these two cases the counts are how a loss shows, and the step can be computed again.
  if (job.attempt.extra_numbers > 0)
    co_return Aborted("a trainer that was lost had sent gradients");
  co_return is_relayed ? Aborted("a relay has lost gradients: ", status.message()) : status;
}

}  // namespace paramd::server
