#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace paramd::transport {

enum class Kind : std::uint8_t { kGrpc, kShm, kCudaIpc, kNccl };

inline constexpr std::array kKindNames = {"grpc", "shm", "cuda-ipc", "nccl"};

inline const char* NameOf(Kind kind) { return kKindNames.at(static_cast<std::size_t>(kind)); }

absl::StatusOr<Kind> ParseKind(const std::string& name);

}  // namespace paramd::transport
