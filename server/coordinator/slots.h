// Elastic steps: trainers lease slots one at a time. session.proto has the contracts.
#pragma once

#include "server/coordinator/job.h"

namespace paramd::server {

// On success the reply comes from HandOutSlots.
absl::Status TakeSlot(Job& job, const Request& request, const v1::TrainerMessage::TakeSlot& terms);

absl::Status FinishSlot(Job& job, PeerId peer, const v1::TrainerMessage::Finish& finish);

// What a trainer that leaves has sent of its open slot's gradients.
enum class Scattered : std::uint8_t { kNothing, kSomething, kUnknown };

// Frees the trainer's slot, if it has one. Gradients cannot be taken out of the sums, so if it has
// sent any, the attempt is void: at once if that is known, and otherwise at the seal.
void LeaveSlots(Job& job, PeerId peer, Scattered scattered, const char* how_it_left);

// Answers the waiting TakeSlot requests that can be answered. Call it after every event.
void HandOutSlots(Job& job);

}  // namespace paramd::server
