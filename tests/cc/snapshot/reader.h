#pragma once

#include <algorithm>
#include <span>

#include "core/snapshot/pieces.h"

namespace paramd::test {

// The pieces must be in host memory, and outlive the reader.
inline snapshot::PieceReader ReaderOf(std::span<const snapshot::PieceMemory> pieces) {
  return [pieces](std::size_t piece, std::uint64_t offset, std::span<std::byte> into) {
    std::ranges::copy(pieces[piece].memory.HostBytes().subspan(offset, into.size()), into.begin());
    return absl::OkStatus();
  };
}

}  // namespace paramd::test
