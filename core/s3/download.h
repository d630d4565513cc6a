// Reads a large object, several ranges ahead.
#pragma once

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "core/source.h"

namespace paramd::s3 {

// Reads fail if the object is replaced meanwhile. They are fastest from front to back.
absl::StatusOr<std::unique_ptr<Source>> OpenObject(const std::filesystem::path& path);

}  // namespace paramd::s3
