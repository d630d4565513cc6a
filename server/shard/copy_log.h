#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "paramd/v1/record.pb.h"
#include "server/keeper/keeper.h"
#include "server/shard/logbook.h"

namespace paramd::server {

// Everything beside its arenas that a successor needs to take a copy over: its label, its progress
// and, for shard 0, the job's record. Not thread-safe.
//
// No failure here stops the copy from working. It is only taken from the keeper, so that no
// successor finds it with an outdated log.
class CopyLog {
 public:
  // Raise this with any change to the arenas, the journal, Placement or record.proto.
  static constexpr std::uint32_t kLayout = 3;

  // A copy that a predecessor left.
  struct Inherited {
    v1::CopyLabel label;
    v1::CopyProgress progress;
    std::vector<UniqueFd> arenas;
  };

  // `keeper` may be null.
  static CopyLog Begin(Keeper* keeper, std::uint64_t id, const v1::CopyLabel& label);
  // Fails unless the descriptors are those of a copy with this id and layout.
  static absl::StatusOr<CopyLog> Adopt(Keeper* keeper, std::uint64_t id, std::vector<UniqueFd> fds,
                                       Inherited& inherited);

  // Gives the log and the arenas to the keeper. Call it after the first Note.
  void HandToKeeper(const absl::StatusOr<std::vector<int>>& arenas);

  void Note(const v1::CopyProgress& progress);
  void Record(const v1::Command::Record& record);
  absl::Status Recall(v1::ShardMessage::Answer& answer) const;

  // Whether Recall would bring the latest record.
  bool is_current() const { return failure_.ok(); }
  // Fails if the copy would not outlive the daemon.
  absl::Status CheckLasting() const;

 private:
  enum Book : std::uint8_t { kLabel, kProgress, kRecord, kBooks };

  CopyLog(Keeper* keeper, std::uint64_t id) : keeper_(keeper), id_(id) {}

  absl::Status CreateBooks(const v1::CopyLabel& label);
  void GiveUpUnlessOk(const absl::Status& status);

  Keeper* keeper_;
  std::uint64_t id_;
  std::vector<Logbook> books_;
  absl::Status failure_;  // Once set, the books are not used.
  absl::Status arenas_last_;
};

}  // namespace paramd::server
