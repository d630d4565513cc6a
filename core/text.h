// Values as messages, logs and tables show them.
#pragma once

#include <cstdint>
#include <string>

#include "absl/types/span.h"

namespace paramd {

// Escapes control characters and invalid UTF-8, so that a name cannot forge a log line or drive a
// terminal.
std::string Printable(const std::string& text);

// Like Printable, but adds single quotes, and shortens very long text.
std::string Quoted(const std::string& text);

bool IsUtf8(const std::string& text);

// For example "512 B" or "1.5 GiB".
std::string FormatBytes(std::uint64_t bytes);

// For example "[3, 5]".
std::string FormatShape(absl::Span<const std::int64_t> shape);

// For example "shard 1" or "shards 1, 3". An empty list gives an empty string.
std::string NameShards(absl::Span<const std::uint32_t> shards);

// A random 64-bit number as 16 hexadecimal digits.
std::string RandomHex();

}  // namespace paramd
