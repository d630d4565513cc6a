// A trainer's session with a job: attaching, creating, holding, writing and leaving.
// session.proto has the contracts.
#pragma once

#include "server/coordinator/job.h"

namespace paramd::server {

// Adds the trainer, and queues its attach.
void Attach(Job& job, const Request& request, const v1::TrainerMessage::Attach& attach);

// Any later message of a trainer that the job knows.
void HandleTrainerMessage(Job& job, PeerId peer, const v1::TrainerMessage& message);

// The trainer's stream has ended.
void HandleTrainerGone(Job& job, PeerId peer);

}  // namespace paramd::server
