// Figures as paramctl's reports and its live view write them.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "paramd/v1/admin.pb.h"

namespace paramd::cli {

// For example "950" or "81.9M".
std::string FormatCount(std::uint64_t count);

// For example "2.315", "5e-05", "inf" or "nan".
std::string FormatNumber(double value, int digits = 4);

// For example "850 us", "12 ms", "1.25 s", "3 min 20 s" or "2 d 4 h".
std::string FormatSeconds(double seconds);

// For example "0.25", "31.5" or "12.4K".
std::string FormatRate(double per_second);

// For example "120", or "120 of 300" if the job knows its final step.
std::string FormatStep(const v1::JobStatus& job);

// Returns one name if all shards use the same transport, else one for each shard: "shm, grpc".
std::string FormatTransports(const v1::TrainerStatus& trainer);

// The parts of a trainer's step in the order of StepTime's fields, as shares of their sum.
struct StepShares {
  static constexpr std::array kNames = {"computing", "weights", "gradients", "others", "update"};

  explicit StepShares(const v1::StepTime& time);

  double seconds = 0;  // The sum. If it is 0, so are the shares.
  std::array<double, kNames.size()> shares = {};
};

// For example "82%".
std::string FormatShare(double share);

}  // namespace paramd::cli
