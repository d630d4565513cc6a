// The end of a step, whether ranks or elastic trainers hold its slots: it is sealed and committed.
#pragma once

#include "server/coordinator/job.h"

namespace paramd::server {

absl::Status ValidateFinish(const Job& job, const v1::TrainerMessage::Finish& finish);

// Queues the commit if every slot is finished, or voids the attempt if they disagree.
void CommitIfComplete(Job& job);

// With that of the last step.
void ReplyWithOutcome(Job& job, const Request& request);

}  // namespace paramd::server
