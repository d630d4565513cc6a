#include "server/shard/drafts.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <utility>

#include "core/dtype.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::server {
namespace {

// `state_bytes` is 0 for a master.
std::uint64_t BytesOfShare(const JobMemory& memory, std::size_t piece, std::uint64_t state_bytes) {
  if (state_bytes == 0) return memory.Array(memory.Whole(piece), v1::MASTER).size();
  return ShareOf(memory.spec(), memory.pieces()[piece], state_bytes).count;
}

// Returns false if both patches change some element, and not in the same way.
bool MergePatch(std::span<const std::byte> patch, std::span<std::byte> into, std::size_t width) {
  const auto is_zero = [](std::span<const std::byte> bytes) {
    return bytes.empty() || (bytes[0] == std::byte{0} &&
                             std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
  };
  if (is_zero(patch) || std::memcmp(patch.data(), into.data(), patch.size()) == 0) return true;
  if (is_zero(into)) {
    std::ranges::copy(patch, into.begin());
    return true;
  }
  if (patch.size() == width) return false;
  const std::size_t half = patch.size() / width / 2 * width;
  return MergePatch(patch.first(half), into.first(half), width) &&
         MergePatch(patch.subspan(half), into.subspan(half), width);
}

}  // namespace

Drafts::Drafts(const JobMemory& memory, std::unique_ptr<Annex> annex,
               const v1::CopyProgress& progress)
    : memory_(memory), annex_(std::move(annex)) {
  const auto adopt = [&](const v1::CopyProgress::Placed& placed, Entries& entries) {
    const std::uint64_t state_bytes = placed.array().state_bytes();
    if (const std::optional<std::size_t> piece = memory.FindPiece(placed.array().tensor())) {
      entries[*piece] = {{placed.at(), BytesOfShare(memory, *piece, state_bytes)}, state_bytes};
    }
  };
  for (const auto& placed : progress.states()) adopt(placed, states_);
  for (const auto& placed : progress.drafts()) adopt(placed, DraftsLike(placed.array()));
}

absl::StatusOr<std::vector<Annex::Place>> Drafts::PlacesIn(const v1::CopyProgress& progress,
                                                           const JobMemory& memory) {
  std::vector<Annex::Place> places;
  for (const auto* list : {&progress.states(), &progress.drafts()}) {
    for (const v1::CopyProgress::Placed& placed : *list) {
      const std::optional<std::size_t> piece = memory.FindPiece(placed.array().tensor());
      if (!piece || !ValidateDraft(memory.spec(), placed.array()).ok()) {
        return DataLoss("its progress is damaged");
      }
      places.push_back({placed.at(), BytesOfShare(memory, *piece, placed.array().state_bytes())});
    }
  }
  return places;
}

absl::StatusOr<Drafts::Entry*> Drafts::Provide(Entries& entries, std::size_t piece,
                                               std::uint64_t state_bytes) {
  const auto found = entries.find(piece);
  if (found != entries.end() && found->second.state_bytes == state_bytes) return &found->second;
  Erase(entries, piece);
  ASSIGN_OR_RETURN(const Annex::Place place,
                   annex_->Allocate(BytesOfShare(memory_, piece, state_bytes)));
  return &(entries[piece] = {place, state_bytes});
}

void Drafts::Erase(Entries& entries, std::size_t piece) {
  if (const auto entry = entries.extract(piece)) annex_->Free(entry.mapped().place);
}

absl::Status Drafts::Write(const v1::Range& range, v1::Part part,
                           std::span<const std::byte> values) {
  ASSIGN_OR_RETURN(const Extent extent, memory_.Locate(range, part));
  Entries& entries = part == v1::STATE ? states_ : part == v1::NEW_STATE ? new_states_ : masters_;
  const bool is_new = !entries.contains(extent.piece);
  ASSIGN_OR_RETURN(Entry* const entry,
                   Provide(entries, extent.piece, IsState(part) ? range.state_bytes() : 0));
  const std::span<std::byte> whole = annex_->At(entry->place).view.HostBytes();
  const std::size_t width = SizeOf(memory_.DTypeOf(extent.piece, part));
  const std::span<std::byte> into = whole.subspan(extent.begin * width, values.size());
  if (is_new && part == v1::PATCH) {
    entry->is_patch = true;
    std::ranges::fill(whole, std::byte{0});
  }
  const std::string& name = memory_.TensorAt(extent.piece).name();
  if (entry->is_patch != (part == v1::PATCH)) {
    return FailedPrecondition(Quoted(name), " is both written to and updated");
  }
  if (part != v1::PATCH) {
    std::ranges::copy(values, into.begin());
  } else if (!MergePatch(values, into, width)) {
    return FailedPrecondition("the trainers disagree: they have written different values into ",
                              Quoted(name), "; make the same change on every rank, or on only one");
  }
  return absl::OkStatus();
}

absl::StatusOr<Buffer> Drafts::Read(const v1::Range& range, v1::Part part) const {
  ASSIGN_OR_RETURN(const Extent extent, memory_.Locate(range, part));
  const Entries& entries = part == v1::STATE       ? states_
                           : part == v1::NEW_STATE ? new_states_
                                                   : masters_;
  const auto found = entries.find(extent.piece);
  if (found == entries.end() && part == v1::NEW_MASTER) {
    return Buffer{memory_.Array(extent, v1::MASTER), memory_.owner()};
  }
  if (found == entries.end() || found->second.is_patch ||
      found->second.state_bytes != range.state_bytes()) {
    return Aborted(Quoted(memory_.TensorAt(extent.piece).name()), " has no such ",
                   v1::Part_Name(part));
  }
  const std::size_t width = SizeOf(memory_.DTypeOf(extent.piece, part));
  return annex_->At(found->second.place).Slice(extent.begin * width, extent.count * width);
}

absl::Status Drafts::Resolve(const DraftList& listed, Stager stager) {
  for (const v1::Draft& draft : listed) {
    RETURN_IF_ERROR(ValidateDraft(memory_.spec(), draft));
    const std::optional<std::size_t> piece = memory_.FindPiece(draft.tensor());
    if (!piece) continue;
    Entries& entries = DraftsLike(draft);
    // No frame brings an empty share.
    if (BytesOfShare(memory_, *piece, draft.state_bytes()) == 0) {
      RETURN_IF_ERROR(Provide(entries, *piece, draft.state_bytes()).status());
    }
    const auto found = entries.find(*piece);
    if (found == entries.end() || found->second.state_bytes != draft.state_bytes()) {
      return DataLoss("a draft of ", Quoted(memory_.TensorAt(*piece).name()), " has not arrived");
    }
    if (!std::exchange(found->second.is_patch, false)) continue;
    const std::span<std::byte> patch = annex_->At(found->second.place).view.HostBytes();
    const auto flip = [&](std::uint64_t offset, std::span<std::byte> master) {
      const auto into = patch.subspan(offset).begin();
      std::transform(master.begin(), master.end(), into, into, std::bit_xor());
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(stager.Read(memory_.Array(memory_.Whole(*piece), v1::MASTER), flip));
  }
  return absl::OkStatus();
}

void Drafts::KeepOnly(const DraftList& listed) {
  std::set<std::pair<const Entries*, TensorId>> kept;
  for (const v1::Draft& draft : listed) kept.emplace(&DraftsLike(draft), draft.tensor());
  for (Entries* entries : {&masters_, &new_states_}) {
    for (auto next = entries->begin(); next != entries->end();) {
      const std::size_t piece = (next++)->first;
      if (!kept.contains({entries, memory_.pieces()[piece].tensor})) Erase(*entries, piece);
    }
  }
}

absl::StatusOr<std::vector<Drafts::Array>> Drafts::Expect(const DraftList& listed) {
  std::vector<Array> arrays;
  for (const v1::Draft& draft : listed) {
    RETURN_IF_ERROR(ValidateDraft(memory_.spec(), draft));
    const std::optional<std::size_t> piece = memory_.FindPiece(draft.tensor());
    if (!piece) continue;
    ASSIGN_OR_RETURN(const Entry* entry, Provide(DraftsLike(draft), *piece, draft.state_bytes()));
    arrays.push_back(ArrayOf(*piece, *entry));
  }
  return arrays;
}

std::vector<std::size_t> Drafts::ChangedPieces() const {
  std::vector<std::size_t> pieces;
  for (const Entries* entries : {&masters_, &new_states_}) {
    for (const auto& [piece, entry] : *entries) pieces.push_back(piece);
  }
  return pieces;
}

void Drafts::Commit() {
  for (const auto& [piece, entry] : std::exchange(new_states_, {})) {
    Erase(states_, piece);
    states_[piece] = entry;
  }
  Drop();
}

void Drafts::Drop() { KeepOnly({}); }

absl::StatusOr<Drafts::Array> Drafts::ResizeState(std::size_t piece, std::uint64_t state_bytes) {
  if (state_bytes == 0) {
    Erase(states_, piece);
    return Array{piece, {}, StateShare()};
  }
  ASSIGN_OR_RETURN(const Entry* entry, Provide(states_, piece, state_bytes));
  return ArrayOf(piece, *entry);
}

Drafts::Array Drafts::ArrayOf(std::size_t piece, const Entry& entry) const {
  Array array{piece, annex_->At(entry.place)};
  if (entry.state_bytes > 0) {
    array.share = ShareOf(memory_.spec(), memory_.pieces()[piece], entry.state_bytes);
  }
  return array;
}

std::vector<Drafts::Array> Drafts::ArraysOf(const Entries& entries) const {
  std::vector<Array> arrays;
  for (const auto& [piece, entry] : entries) arrays.push_back(ArrayOf(piece, entry));
  return arrays;
}

void Drafts::Describe(v1::CopyProgress& progress, bool sealed) const {
  const auto list = [&](const Entries& entries, auto& into) {
    for (const auto& [piece, entry] : entries) {
      v1::CopyProgress::Placed& placed = *into.Add();
      placed.mutable_array()->set_tensor(memory_.pieces()[piece].tensor);
      placed.mutable_array()->set_state_bytes(entry.state_bytes);
      placed.set_at(entry.place.at);
    }
  };
  progress.clear_states();
  progress.clear_drafts();
  list(states_, *progress.mutable_states());
  if (!sealed) return;
  list(masters_, *progress.mutable_drafts());
  list(new_states_, *progress.mutable_drafts());
}

}  // namespace paramd::server
