#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "absl/status/status.h"
#include "core/unique_fd.h"

namespace paramd::server {

// The descriptors of each copy's memory, by the copy's id.
using KeptMemory = std::map<std::uint64_t, std::vector<UniqueFd>>;

// Keeps a daemon's memory alive past the daemon's death, by holding its descriptors. Thread-safe.
class Keeper {
 public:
  virtual ~Keeper() = default;

  // The descriptors must stay open until Release, or for as long as the keeper is in use.
  virtual void Hold(std::uint64_t id, std::vector<int> fds) = 0;
  virtual void Release(std::uint64_t id) = 0;

  // Fails while what is held would not outlive the daemon.
  virtual absl::Status status() = 0;
};

}  // namespace paramd::server
