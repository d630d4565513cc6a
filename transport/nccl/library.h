// NCCL, loaded at run time. The little of its stable interface that we use is declared here, so
// that building needs no NCCL; the tests' stand-in is compiled against the real nccl.h.
#pragma once

#include <array>
#include <cstddef>
#include <string>

#include "absl/status/statusor.h"

namespace paramd::transport::nccl {

using Result = int;
inline constexpr Result kSuccess = 0;
inline constexpr Result kInProgress = 7;

inline constexpr int kUint8 = 1;

struct Comm;

struct UniqueId {
  std::array<char, 128> bytes;
};

// ncclConfig_t as NCCL 2.14 introduced it. Later versions recognise it by `size` and `version`.
struct Config {
  std::size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21400;
  int blocking = 0;
};

struct Library {
  // Loads libnccl.so.2. A copy that is already in the process, such as torch's, is preferred.
  static absl::StatusOr<const Library*> Load();

  // kInProgress also counts as OK.
  absl::Status ToStatus(Result result) const;

  Result (*get_unique_id)(UniqueId*);
  Result (*init_rank)(Comm**, int ranks, UniqueId, int rank, Config*);
  Result (*get_async_error)(Comm*, Result*);
  Result (*abort)(Comm*);
  Result (*send)(const void*, std::size_t count, int type, int peer, Comm*, void* stream);
  Result (*receive)(void*, std::size_t count, int type, int peer, Comm*, void* stream);
  const char* (*get_error_string)(Result);
};

}  // namespace paramd::transport::nccl
