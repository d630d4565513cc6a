#include "core/checksum.h"

#include <xxhash.h>
// Makes the same calls use AVX2 or AVX-512 where the CPU has it, instead of SSE2.
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>
#endif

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
