// Values as messages, logs and tables show them.
#pragma once

#include <cstdint>
#include <string>

#include "absl/types/span.h"

namespace paramd {

// Control characters and invalid UTF-8 escaped, so that a name cannot forge a log line or drive
// a terminal.
std::string Printable(const std::string& text);

// Printable, in single quotes, and cut short if it is very long.
std::string Quoted(const std::string& text);

bool IsUtf8(const std::string& text);

// "512 B", "1.5 GiB".
std::string FormatBytes(std::uint64_t bytes);

// "[3, 5]".
std::string FormatShape(absl::Span<const std::int64_t> shape);

// "shard 1", "shards 1, 3"; empty for none.
std::string NameShards(absl::Span<const std::uint32_t> shards);

// A random 64-bit number as 16 hexadecimal digits.
std::string RandomHex();

}  // namespace paramd
