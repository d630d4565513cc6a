// What needs no server. tests/python/daemon/test_s3.py has the rest.
#include <gtest/gtest.h>

#include <cstdlib>

#include "core/limits.h"
#include "core/s3/address.h"
#include "core/s3/upload.h"

namespace paramd::s3 {
namespace {

TEST(S3Test, PartsKeepToTheLimitsAtAnySize) {
  constexpr std::uint64_t kLargest = 5 * 1024 * kGiB;
  for (const std::uint64_t near : {kMiB, 80'000 * kMiB, 90'000 * kMiB, kLargest - 1}) {
    for (const std::uint64_t bytes : {near - 1, near, near + 1}) {
      const std::uint64_t part = PartBytesFor(bytes).value();
      EXPECT_GE(part, 5 * kMiB);
      EXPECT_LE(part, 5 * kGiB);
      EXPECT_GE(part * 10'000, bytes);
    }
  }
  EXPECT_FALSE(PartBytesFor(kLargest + 1).ok());
}

TEST(S3Test, RefusesPathsThatNameNoObject) {
  for (const char* path :
       {"s3://", "s3:///prefix", "s3://a b/key", "s3://bucket/../other", "s3://bucket/\xff"}) {
    EXPECT_FALSE(Address::Of(path).ok()) << path;
  }
  EXPECT_TRUE(Address::Of("s3://bucket/" + std::string(1024, 'k')).ok());
  EXPECT_FALSE(Address::Of("s3://bucket/" + std::string(1025, 'k')).ok());
}

TEST(S3Test, NamesTheBucketInTheHostUnlessNoCertificateWouldMatch) {
  for (const char* name : {"AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"}) unsetenv(name);
  for (const char* name : {"AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"}) setenv(name, "/", 1);
  setenv("AWS_REGION", "eu-west-1", 1);
  EXPECT_EQ(
      UrlOf(Address::Of("s3://my-bucket//a b/%41").value(), {{"uploads", ""}, {"prefix", "a/"}}),
      "https://my-bucket.s3.eu-west-1.amazonaws.com/a%20b/%2541?prefix=a%2F&uploads=");
  EXPECT_EQ(UrlOf(Address::Of("s3:/my.bucket/a").value()),
            "https://s3.eu-west-1.amazonaws.com/my.bucket/a");
}

}  // namespace
}  // namespace paramd::s3
