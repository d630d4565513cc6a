// Where an object is, by its path and the AWS_* variables.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "absl/status/statusor.h"

namespace paramd::s3 {

// Whether the path starts with "s3://", or with the "s3:/" that Python's pathlib makes of that.
bool IsInS3(const std::filesystem::path& path);

struct Address {
  static absl::StatusOr<Address> Of(const std::filesystem::path& path);

  // What the keys of the objects in this directory start with.
  std::string prefix() const { return key.empty() ? "" : key + "/"; }
  Address whole_bucket() const { return {bucket, ""}; }

  std::string bucket;
  std::string key;
};

using Query = std::map<std::string, std::string>;

// The result is in the canonical form of AWS's signatures, since curl signs it as it is.
std::string UrlOf(const Address& address, const Query& query = {});
std::string FormOf(const Query& query);

std::string Region();
// The URL of "s3" or "sts" that a variable gives, or else an empty one.
std::string CustomEndpoint(const std::string& service);
std::string AwsHost(const std::string& service);

}  // namespace paramd::s3
