// A job's record: what a new coordinator needs to go on with it. The copies of shard 0 keep it, so
// it survives whatever they do. No trainer hears of a step, a write or an Amend before all of those
// copies have it.
#pragma once

#include <memory>
#include <string>

#include "core/spec.h"
#include "paramd/v1/record.pb.h"
#include "server/coordinator/job.h"

namespace paramd::server {

// The job as it is, but without its buffers.
v1::JobRecord DraftRecord(Job& job);

// Sends a draft, with the job's buffers as `changed_buffers` leaves them. Every copy has it once
// the round is done. Nothing else may be recorded between a step's entry and its commit.
std::unique_ptr<Round> SendRecord(Job& job, v1::JobRecord draft,
                                  const ModelBuffers& changed_buffers = {});
Task AwaitRecord(std::unique_ptr<Round> round);

// Replaces all that is recorded with the job as it is. A new copy of shard 0 needs this, and so
// does a change that may have touched any buffer.
Task RecordAnew(Job& job);

// Combines the entries that a Recall has brought. Fails if the job must return to its head.
absl::StatusOr<v1::JobRecord> ReadRecord(const std::string& log);

// Makes the job what the record says.
void AdoptRecord(Job& job, v1::JobRecord record);

}  // namespace paramd::server
