#pragma once

#include "core/storage.h"

namespace paramd::s3 {

// S3 as a Storage. A directory is a prefix of keys, and every write is durable once it is answered.
const Storage& TheStorage();

}  // namespace paramd::s3
