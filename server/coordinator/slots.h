// Elastic steps: trainers lease slots one at a time. session.proto has the contracts.
#pragma once

#include "server/coordinator/job.h"

namespace paramd::server {

// On success the reply comes from HandOutSlots.
absl::Status TakeSlot(Job& job, const Request& request, const v1::TrainerMessage::TakeSlot& terms);

absl::Status FinishSlot(Job& job, PeerId peer, const v1::TrainerMessage::Finish& finish);

// As ReleaseRank, for a trainer that may be elastic.
void LeaveSlots(Job& job, PeerId peer, bool may_have_scattered, const char* how_it_left);

// Answers those that wait, as far as it can. Follows every event.
void HandOutSlots(Job& job);

}  // namespace paramd::server
