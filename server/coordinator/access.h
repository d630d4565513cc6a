// A trainer's session with a job: attaching, creating, holding, writing and leaving.
// session.proto has the contracts.
#pragma once

#include "server/coordinator/job.h"

namespace paramd::server {

absl::Status ValidateAttach(const v1::TrainerMessage::Attach& attach);

// Adds the trainer, and queues its attach.
void Attach(Job& job, const Request& request, const v1::TrainerMessage::Attach& attach);

// Handles any message after the Attach, from a trainer that the job knows.
void HandleTrainerMessage(Job& job, PeerId peer, const v1::TrainerMessage& message);

// Removes a trainer whose stream has ended.
void HandleTrainerGone(Job& job, PeerId peer);

// Ends the sessions of trainers that are silent, or whose open slot makes no progress.
void DismissStalledTrainers(Job& job);

// Ends the sessions of read-only tokens, so that their holds cannot delay a final snapshot.
void DismissReadOnlySessions(Job& job);

}  // namespace paramd::server
