// Sealing and committing a step, whether ranks or elastic trainers computed its slots.
#pragma once

#include "server/coordinator/job.h"

namespace paramd::server {

// Validates a Finish, and reserves memory for its trainer state and buffers.
absl::Status AdmitFinish(Job& job, const v1::TrainerMessage::Finish& finish);

// Fails with the first setting in which two admitted finishes differ. `holder` is the word for them
// in the message: "rank" or "slot".
absl::Status CheckAgreement(const char* holder, std::uint32_t first_index,
                            const v1::TrainerMessage::Finish& first, std::uint32_t other_index,
                            const v1::TrainerMessage::Finish& other);

// Queues the commit if every slot is finished, or voids the attempt if ranks disagree.
void CommitIfComplete(Job& job);

// Commits the drafts that the ranks have reported, and leaves the attempt open. It runs in
// Job::operations. After a failure the caller must void the attempt.
Task CommitDrafts(Job& job);

// Replies with the outcome of the last committed step.
void ReplyWithOutcome(Job& job, const Request& request);

}  // namespace paramd::server
