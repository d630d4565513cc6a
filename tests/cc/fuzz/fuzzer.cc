#include "tests/cc/fuzz/fuzzer.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <span>

#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"
#include "google/protobuf/stubs/logging.h"

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t max_size);

namespace paramd::fuzz {
namespace {

constexpr std::size_t kMostGrowthBytes = 128;
constexpr std::size_t kLongestRefusal = 8 * kKiB;

[[noreturn]] void Fail(const char* what, const absl::Status& status) {
  std::cerr << what << ": " << Printable(status.ToString()) << '\n';
  std::abort();
}

// Every seed must be accepted. Otherwise the fuzzer would never get past validation, and would
// still pass.
void WriteSeeds(const std::filesystem::path& corpus) {
  int count = 0;
  for (const std::string& seed : Seeds()) {
    MustSucceed(Annotate(Run(seed), absl::StrCat("seed ", count)));
    std::ofstream(corpus / absl::StrCat("seed-", count++), std::ios::binary) << seed;
  }
}

}  // namespace

std::string MutateBytes(std::string bytes) {
  const std::size_t size = bytes.size();
  bytes.resize(size + kMostGrowthBytes);
  bytes.resize(LLVMFuzzerMutate(reinterpret_cast<std::uint8_t*>(bytes.data()), size, bytes.size()));
  return bytes;
}

void MustSucceed(const absl::Status& status) {
  if (!status.ok()) Fail("this must not fail", status);
}

void CheckRefusal(const absl::Status& status) {
  if (status.ok()) return;
  if (absl::IsUnknown(status) || absl::IsInternal(status)) Fail("a meaningless code", status);
  const std::string message(status.message());
  if (message.empty() || message.size() > kLongestRefusal) Fail("an empty or long message", status);
  if (Printable(message) != message) Fail("an unprintable message", status);
}

// The first directory among the arguments is the corpus.
extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  static const google::protobuf::LogSilencer silencer;  // It complains of each malformed input.
  for (const char* argument : std::span(*arguments, *count)) {
    std::error_code not_a_path;
    if (!std::filesystem::is_directory(argument, not_a_path)) continue;
    WriteSeeds(argument);
    break;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  CheckRefusal(Run({data, size}));
  return 0;
}

extern "C" std::size_t LLVMFuzzerCustomMutator(char* data, std::size_t size, std::size_t max_size,
                                               unsigned seed) {
  const std::string mutated = Mutate({data, size}, seed);
  return mutated.size() > max_size ? size : mutated.copy(data, max_size);
}

}  // namespace paramd::fuzz
