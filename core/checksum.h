#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

struct XXH3_state_s;

namespace paramd {

// XXH3-128 of a stream of bytes. It detects damage, not tampering.
class Checksum {
 public:
  static constexpr std::size_t kHexDigits = 32;

  Checksum();

  void Add(std::span<const std::byte> bytes);

  // Returns the checksum as `xxhsum -H2` prints it.
  std::string Hex() const;

 private:
  struct FreeState {
    void operator()(XXH3_state_s* state) const;
  };

  std::unique_ptr<XXH3_state_s, FreeState> state_;
};

}  // namespace paramd
