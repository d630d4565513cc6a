// Steps with fixed ranks: each trainer claims one slot of every step.
// session.proto has the contracts. A refused request changes nothing.
#pragma once

#include "server/coordinator/job.h"

namespace paramd::server {

absl::Status ClaimRank(Job& job, PeerId peer, const v1::TrainerMessage::Claim& claim);

// On success, the reply is sent when the step commits or becomes void.
absl::Status FinishRank(Job& job, const Request& request, const v1::TrainerMessage::Finish& finish);

absl::Status MeetRanks(Job& job, const Request& request, const v1::TrainerMessage::Meet& meet);
absl::Status DiscardAttempt(Job& job, PeerId peer, const v1::TrainerMessage::Discard& discard);

// Frees the trainer's rank, if it has one. Its gradients cannot be taken out of the sums, so if it
// may have sent any, the attempt is void, and `how_it_left` says why.
void ReleaseRank(Job& job, PeerId peer, bool may_have_scattered, const char* how_it_left);

}  // namespace paramd::server
