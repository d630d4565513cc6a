// Decides who may create or join a job. session.proto has the contracts.
#pragma once

#include <cstdint>

#include "server/coordinator/job.h"

namespace paramd::server {

// Why a trainer may take the job's values in place of its own.
enum class JoinBasis : std::uint8_t {
  kCreator,
  kUser,      // It asked for the job as it is, or joins trainers that are using it.
  kLateRank,  // It is the first to attach with its rank, and has the creator's world size.
  kNone,      // There is no such reason, and the job could be left over from another run.
};

bool MayCreate(const v1::TrainerMessage::Attach& attach);
absl::Status CheckMayJoin(const Job& job, const v1::TrainerMessage::Attach& attach);

// Notes which ranks the creator's run has, so that each may join once without `resume`.
void AwaitOtherRanks(Job& job, const v1::TrainerMessage::Attach& attach);

// Records a trainer that has passed CheckMayJoin, and returns why it may join.
JoinBasis NoteArrival(Job& job, const v1::TrainerMessage::Attach& attach);

}  // namespace paramd::server
