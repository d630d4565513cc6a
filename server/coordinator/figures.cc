#include "server/coordinator/figures.h"

#include <algorithm>

#include "core/limits.h"

namespace paramd::server {

void NoteFigures(Job& job, PeerId peer, const v1::SlotFigures& figures) {
  Trainer& trainer = job.trainers.at(peer);
  trainer.status.set_slot_seconds((job.cluster.uptime() - trainer.slot_began_at).count());
  if (figures.ByteSizeLong() > 2 * kMaxShownPathBytes) return;
  if (figures.has_time()) *trainer.status.mutable_time() = figures.time();
  trainer.status.set_advice(figures.advice());
  // Ranks may have folders of their own.
  if (figures.output_dir().empty() || trainer.status.rank() != 0) return;
  v1::JobPolicy policy;
  policy.set_output_dir(figures.output_dir());
  if (job.AdoptPolicy(policy)) job.UpdateCatalog();
}

void AddFigures(const Job& job, v1::StepOutcome& outcome) {
  outcome.set_seconds(job.tally.StepSoFar(job.cluster.uptime()).count());
  const auto& groups = job.attempt.finished.at(0).finish.settings().groups();
  if (!groups.empty()) outcome.set_lr(groups[0].lr());
  double loss = 0;
  bool all_have_loss = true;
  for (const auto& [index, slot] : job.attempt.finished) {
    const v1::SlotFigures& figures = slot.finish.figures();
    outcome.set_samples(outcome.samples() + figures.samples());
    outcome.set_tokens(outcome.tokens() + figures.tokens());
    outcome.set_final_step(std::max(outcome.final_step(), figures.final_step()));
    loss += figures.loss();
    all_have_loss &= figures.has_loss();
  }
  if (!all_have_loss) return;
  outcome.set_loss(loss / static_cast<double>(std::max<std::uint64_t>(outcome.items(), 1)));
}

}  // namespace paramd::server
