// The end of a step, whether ranks or elastic trainers hold its slots: it is sealed and committed.
#pragma once

#include "server/coordinator/job.h"

namespace paramd::server {

// Validates it, and reserves the memory that the job will keep of it.
absl::Status AdmitFinish(Job& job, const v1::TrainerMessage::Finish& finish);

// Names the first setting in which two admitted finishes differ. `holder` is "rank" or "slot".
absl::Status CheckAgreement(const char* holder, std::uint32_t first_index,
                            const v1::TrainerMessage::Finish& first, std::uint32_t other_index,
                            const v1::TrainerMessage::Finish& other);

// Queues the commit if every slot is finished, or voids the attempt if ranks disagree.
void CommitIfComplete(Job& job);

// With that of the last step.
void ReplyWithOutcome(Job& job, const Request& request);

}  // namespace paramd::server
