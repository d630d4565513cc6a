// What each fuzzer defines, and the checks that all share. fuzzer.cc connects them to libFuzzer.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace paramd::fuzz {

// Valid inputs: Run must accept each of them.
std::vector<std::string> Seeds();

// Returns the first refusal, if there was any. A broken property ends the process.
absl::Status Run(const std::string& input);

// A variation of `input`, which depends only on libFuzzer's own random numbers and `seed`.
std::string Mutate(const std::string& input, std::uint32_t seed);

// libFuzzer's mutations, which know the values that the program has compared.
std::string MutateBytes(std::string bytes);

// Ends the process, showing `status`, unless it is OK.
void MustSucceed(const absl::Status& status);

// Ends the process unless `status` is OK or a proper refusal: a code that means something, and a
// short message that can travel in a protobuf and be shown on a terminal.
void CheckRefusal(const absl::Status& status);

}  // namespace paramd::fuzz
