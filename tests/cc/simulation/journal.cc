#include "tests/cc/simulation/journal.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace paramd::simulation {
namespace {

// Files get random names and real times, which are all that differs between two runs of one seed.
void MaskRandomNames(std::string& line) {
  constexpr std::size_t kRandomDigits = 16;
  for (std::size_t begin = 0; begin < line.size();) {
    const std::size_t end =
        std::min(line.find_first_not_of("0123456789abcdef", begin), line.size());
    if (end - begin == kRandomDigits) line.replace(begin, kRandomDigits, kRandomDigits, 'x');
    begin = end + 1;
  }
  for (const char* record : {" entry: \"", " record: \""}) {  // A record has such times, in binary.
    line.resize(std::min(line.find(record), line.size()));
  }
  const std::string time_field = "modified_unix_ns: ";
  for (std::size_t at = 0; (at = line.find(time_field, at)) != std::string::npos;) {
    at += time_field.size();
    line.erase(at, line.find(' ', at) - at);
  }
}

}  // namespace

void Journal::WriteLine(std::string line) {
  MaskRandomNames(line);
  const std::chrono::duration<double> now = timeline_.now();
  *trace_ << absl::StrFormat("%10.6f %s\n", now.count(), line) << std::flush;
}

}  // namespace paramd::simulation
