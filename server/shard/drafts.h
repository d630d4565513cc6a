#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/stager.h"
#include "paramd/v1/record.pb.h"
#include "server/shard/annex.h"
#include "server/shard/job_memory.h"

namespace paramd::server {

using DraftList = google::protobuf::RepeatedPtrField<v1::Draft>;

// What a copy keeps in its annex: the open attempt's drafts, and the states of the tensors that
// trainers update. A draft changes nothing until it is applied, so dropping it undoes it. A new
// master is copied into place, which can be repeated after a kill. A new state takes the old one's
// place in the index. Not thread-safe.
class Drafts {
 public:
  // One piece's part of a draft or of a state.
  struct Array {
    std::size_t piece = 0;
    Buffer memory;
    std::optional<StateShare> share;  // Absent for a new master.
  };

  // `memory` must outlive the result, and `annex` has the places that PlacesIn lists.
  Drafts(const JobMemory& memory, std::unique_ptr<Annex> annex, const v1::CopyProgress& progress);
  static absl::StatusOr<std::vector<Annex::Place>> PlacesIn(const v1::CopyProgress& progress,
                                                            const JobMemory& memory);

  // Takes one range of a STATE, or of a draft. `values` has the dtype that PartDType gives.
  absl::Status Write(const v1::Range& range, v1::Part part, std::span<const std::byte> values);
  // Finds one range of a STATE, a NEW_STATE or a NEW_MASTER.
  absl::StatusOr<Buffer> Read(const v1::Range& range, v1::Part part) const;

  // Turns the listed patches into new masters, after which they take no more patches. Fails if a
  // listed draft is missing. No queued work may touch the masters.
  absl::Status Resolve(const DraftList& listed, Stager stager);
  // Drops the drafts that are not listed. They come from a trainer that was lost.
  void KeepOnly(const DraftList& listed);
  // Makes room for the listed drafts, for the caller to fill.
  absl::StatusOr<std::vector<Array>> Expect(const DraftList& listed);

  bool empty() const { return masters_.empty() && new_states_.empty(); }
  std::vector<Array> NewMasters() const { return ArraysOf(masters_); }
  std::vector<std::size_t> ChangedPieces() const;
  // Makes the new states current, and drops the new masters, which the caller has put in place.
  void Commit();
  void Drop();

  std::vector<Array> States() const { return ArraysOf(states_); }
  // Gives the piece a state of that size, with arbitrary contents. 0 means none.
  absl::StatusOr<Array> ResizeState(std::size_t piece, std::uint64_t state_bytes);

  // Lists the states, and with `sealed` the drafts, for a successor.
  void Describe(v1::CopyProgress& progress, bool sealed) const;
  Annex& annex() { return *annex_; }

 private:
  struct Entry {
    Annex::Place place;
    std::uint64_t state_bytes = 0;
    bool is_patch = false;
  };
  using Entries = std::map<std::size_t, Entry>;  // By piece.

  Entries& DraftsLike(const v1::Draft& draft) {
    return draft.state_bytes() > 0 ? new_states_ : masters_;
  }
  // Keeps the piece's entry if that has the size already.
  absl::StatusOr<Entry*> Provide(Entries& entries, std::size_t piece, std::uint64_t state_bytes);
  void Erase(Entries& entries, std::size_t piece);
  Array ArrayOf(std::size_t piece, const Entry& entry) const;
  std::vector<Array> ArraysOf(const Entries& entries) const;

  const JobMemory& memory_;
  const std::unique_ptr<Annex> annex_;
  Entries masters_;
  Entries new_states_;
  Entries states_;
};

}  // namespace paramd::server
