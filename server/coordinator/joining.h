// Who may create or join a job, and on whose values. session.proto has the contracts.
#pragma once

#include <cstdint>

#include "server/coordinator/job.h"

namespace paramd::server {

// Why a trainer may take the job's values in place of its own.
enum class Standing : std::uint8_t {
  kCreator,
  kUser,      // It asked for the job as it is, or joins trainers that are using it.
  kLateRank,  // It is the first to come with its rank, in a run of the creator's size.
  kStranger,  // It may not: the job could be left over from another run.
};

bool MayCreate(const v1::TrainerMessage::Attach& attach);
absl::Status CheckMayJoin(const Job& job, const v1::TrainerMessage::Attach& attach);

// For the trainer that creates the job.
void AwaitOtherRanks(Job& job, const v1::TrainerMessage::Attach& attach);

// For one that has passed CheckMayJoin.
Standing NoteArrival(Job& job, const v1::TrainerMessage::Attach& attach);

}  // namespace paramd::server
