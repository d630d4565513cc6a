// Where ranks wait for one another within an attempt; Meet in session.proto has the contracts.
#pragma once

#include "server/coordinator/job.h"

namespace paramd::server {

// Replies by itself, unless it fails.
absl::Status Arrive(Job& job, const Request& request, std::uint32_t rank,
                    const v1::TrainerMessage::Meet& meet);

// Ends the rank's wait, if it has one, because it has asked for something else since.
void Withdraw(Job& job, std::uint32_t rank);

// Queues the meeting that the ranks are ready for, or else summons those that are missing. Returns
// true if it has changed the job.
bool TendMeetings(Job& job);

}  // namespace paramd::server
