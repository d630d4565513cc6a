#pragma once

#include "google/protobuf/message.h"
#include "nlohmann/json.hpp"

namespace paramd::cli {

using Json = nlohmann::ordered_json;

// Returns every field under its name in the .proto file, with null for one that is absent or not
// finite. Protobuf's own JSON would quote 64-bit integers and leave out absent messages.
Json ToJson(const google::protobuf::Message& message);

// Returns ASCII text that ends with a newline. An `indent` of -1 makes it one line.
std::string Dump(const Json& json, int indent);

}  // namespace paramd::cli
