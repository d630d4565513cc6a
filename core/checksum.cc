#include "core/checksum.h"

#include <xxhash.h>

#include "absl/strings/str_format.h"
#include "core/status.h"

namespace paramd {

Checksum::Checksum() : state_(XXH3_createState()) {
  PARAMD_CHECK(state_ != nullptr);
  XXH3_128bits_reset(state_.get());
}

void Checksum::Add(std::span<const std::byte> bytes) {
  XXH3_128bits_update(state_.get(), bytes.data(), bytes.size());
}

std::string Checksum::Hex() const {
  const XXH128_hash_t hash = XXH3_128bits_digest(state_.get());
  return absl::StrFormat("%016x%016x", hash.high64, hash.low64);
}

void Checksum::FreeState::operator()(XXH3_state_s* state) const { XXH3_freeState(state); }

}  // namespace paramd
