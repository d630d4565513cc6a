// Inputs that are protobuf messages.
#pragma once

#include <cstdint>
#include <string>

#include "core/status.h"
#include "google/protobuf/message.h"
#include "google/protobuf/text_format.h"

namespace paramd::fuzz {

// Changes, adds, copies, moves or removes one field, at any depth.
void MutateField(google::protobuf::Message& message, std::uint32_t seed);

template <typename Message>
std::string MutateAs(const std::string& input, std::uint32_t seed) {
  Message message;
  if (!message.ParseFromString(input)) message.Clear();
  MutateField(message, seed);
  return message.SerializeAsString();
}

// For seeds, which are written in protobuf's text format.
template <typename Message>
std::string Serialized(const std::string& text) {
  Message message;
  PARAMD_CHECK(google::protobuf::TextFormat::ParseFromString(text, &message));
  return message.SerializeAsString();
}

}  // namespace paramd::fuzz
