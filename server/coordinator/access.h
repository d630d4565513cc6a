// A trainer's session with a job: attaching, creating, holding, writing and leaving.
// session.proto has the contracts.
#pragma once

#include "server/coordinator/job.h"

namespace paramd::server {

absl::Status ValidateAttach(const v1::TrainerMessage::Attach& attach);

// Adds the trainer, and queues its attach.
void Attach(Job& job, const Request& request, const v1::TrainerMessage::Attach& attach);

// Any later message of a trainer that the job knows.
void HandleTrainerMessage(Job& job, PeerId peer, const v1::TrainerMessage& message);

// The trainer's stream has ended.
void HandleTrainerGone(Job& job, PeerId peer);

// Ends the sessions of trainers that are silent, or whose open slot makes no progress.
void DismissStalledTrainers(Job& job);

// So that none of their holds comes before a final snapshot.
void DismissReadOnlySessions(Job& job);

}  // namespace paramd::server
