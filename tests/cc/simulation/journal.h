// What a run leaves behind: its verdict, which paths it reached, and on request a trace.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <ostream>
#include <string>

#include "absl/strings/str_cat.h"
#include "tests/cc/simulation/timeline.h"

namespace paramd::simulation {

enum class Invariant : std::uint8_t {
  // A committed step holds each slot's batch exactly once, from one attempt.
  kExactlyOnce = 1,
  // All shards apply or skip alike, and match a sequential reference.
  kMatchesReference,
  // An accepted read equals its labelled version.
  kTrueReads,
  // Reported outcomes are true, and rollbacks are announced.
  kTrueReports,
  // Fenced messages change nothing; epochs never repeat.
  kFencing,
  // A manifest describes one committed step, and all its files exist.
  kWholeSnapshots,
  // The head is restorable, and an ancestor of the live state.
  kSoundHead,
  // Once faults stop, every call finishes or names its blocker, within its memory budget.
  kProgress,
  // A step that any trainer was told of is never undone while one copy of each shard lives.
  kNoLoss,
};

struct Violation {
  Invariant invariant;
  std::string what;
};

// How often each fault or path was reached, by name.
using Tally = std::map<std::string, std::uint64_t>;

class Journal {
 public:
  // `trace` may be null.
  Journal(const Timeline& timeline, std::ostream* trace) : timeline_(timeline), trace_(trace) {}

  bool tracing() const { return trace_ != nullptr; }
  template <typename... Parts>
  void Trace(const Parts&... parts) {
    if (tracing()) WriteLine(absl::StrCat(parts...));
  }

  // Counts `path`, and traces it with `details`.
  template <typename... Parts>
  void Reach(const char* path, const Parts&... details) {
    ++tally_[path];
    Trace("== ", path, " ", details...);
  }

  // Returns `holds`. The first violation ends the run.
  template <typename... Parts>
  bool Expect(Invariant invariant, bool holds, const Parts&... otherwise) {
    if (holds || violation_) return holds;
    violation_ = {invariant, absl::StrCat(otherwise...)};
    Trace("!! ", violation_->what);
    return false;
  }

  const Tally& tally() const { return tally_; }
  const std::optional<Violation>& violation() const { return violation_; }

 private:
  void WriteLine(std::string line);

  const Timeline& timeline_;
  std::ostream* const trace_;
  Tally tally_;
  std::optional<Violation> violation_;
};

}  // namespace paramd::simulation
