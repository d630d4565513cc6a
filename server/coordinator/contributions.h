// What the slots of an attempt have sent to the shards, taken together.
#pragma once

#include <cstdint>
#include <map>

#include "core/edits.h"
#include "server/coordinator/job.h"

namespace paramd::server {

// Each slot's Finish, or what it has reported so far, by the slot's index.
using Contributions = std::map<std::uint32_t, const v1::TrainerMessage::Finish*>;

Contributions ContributionsTo(const Attempt& attempt);

// Checks all of a Finish that a Meet has too.
absl::Status ValidateContribution(const Job& job, const v1::TrainerMessage::Finish& finish);

// Fails, naming a tensor, unless the slots have done the same to their gradients.
absl::Status CheckSameEdits(const Job& job, const Contributions& contributions);

std::uint64_t ItemsOf(const Contributions& contributions);

// Lists the drafts, and the tensors that have a gradient once `edits` have dropped theirs.
v1::Command::Seal SealFor(const Contributions& contributions, const GradientEdits& edits);

// Has each primary run `command`, which is a Seal or a Settle, on what it must have received from
// the attempt's slots. Any relays are flushed first. It ends early if the attempt becomes void.
Task AskPrimariesToCheck(Job& job, v1::Command command, Answers* answers = nullptr);

}  // namespace paramd::server
