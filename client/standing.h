// Where a trainer stands in relation to its job. client/recovery.h moves it between these states.
#pragma once

#include <cstdint>

namespace paramd::client {

// How a trainer takes part in steps.
enum class Role : std::uint8_t {
  kFollower,  // Others take the steps. This is a reader, or a trainer that has left its slots.
  kRank,      // It holds the same slot of every step.
  kElastic,   // It leases slots, one at a time.
};

// How far a trainer has come with its slot.
enum class Phase : std::uint8_t {
  kIdle,       // It has computed nothing since the last outcome.
  kForward,    // It has read weights that gradients may come from.
  kBackward,   // It has produced gradients.
  kFinishing,  // Its finish is unanswered, so only the coordinator knows if the step committed.
  kCommitted,  // The step committed as the connection was lost. The next Step returns the outcome.
};

// Why the job is not at the step that the trainer's own state, such as its scheduler, belongs to.
enum class Lag : std::uint8_t {
  kNone,
  kMissedSteps,  // Others have taken steps without this trainer.
  kRestored,     // Someone has restored a snapshot.
  kOutage,       // The trainer rejoined and found the job at another step, as after a rollback.
};

// What protects a trainer's read from changes to the weights.
enum class Footing : std::uint8_t {
  kNone,
  kHoldsStep,  // No step can commit until the trainer finishes its slot.
  // In addition, any other change makes the slot void, and the slot waits for the read's stream
  // before it finishes. So the read need only be queued on that stream.
  kInPass,
};

struct Standing {
  Role role = Role::kFollower;
  Phase phase = Phase::kIdle;
  Lag lag = Lag::kNone;
  // What the trainer is computing cannot be applied. Its gradients are dropped until it finishes.
  bool is_void = false;
  // Grows with every write, restore and rollback, and if a rank finds that it has missed steps. For
  // a follower, patches count too. An outage that loses nothing leaves it alone.
  std::uint64_t rewrites = 0;
};

// These only grow, also across outages, so an equal count proves that nothing has changed.
struct Revisions {
  // Grows whenever the weights may have changed other than by a step of this trainer's.
  std::uint64_t weights = 0;
  // Grows whenever a frozen tensor may have changed, even by such a step.
  std::uint64_t frozen = 0;
};

}  // namespace paramd::client
