#include "core/s3/address.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/s3/settings.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::s3 {
namespace {

constexpr std::size_t kMaxKeyBytes = 1024;

std::string PercentEncode(const std::string& text, absl::string_view also_plain = "") {
  std::string encoded;
  for (const char c : text) {
    if (absl::ascii_isalnum(c) || absl::StrContains("-._~", c) ||
        absl::StrContains(also_plain, c)) {
      encoded += c;
    } else {
      absl::StrAppendFormat(&encoded, "%%%02X", static_cast<unsigned char>(c));
    }
  }
  return encoded;
}

bool FitsInHostName(const std::string& bucket) {
  return std::ranges::all_of(
      bucket, [](char c) { return absl::ascii_islower(c) || absl::ascii_isdigit(c) || c == '-'; });
}

}  // namespace

bool IsInS3(const std::filesystem::path& path) { return path.native().starts_with("s3:/"); }

absl::StatusOr<Address> Address::Of(const std::filesystem::path& path) {
  const std::vector<std::string> names = absl::StrSplit(path.native(), '/', absl::SkipEmpty());
  const auto is_dots = [](const std::string& name) { return name == "." || name == ".."; };
  // An unset variable in "s3://$BUCKET/prefix" must not make the prefix the bucket.
  if (names.size() < 2 || path.native().starts_with("s3:///") ||
      PercentEncode(names[1]) != names[1] || std::ranges::any_of(names, is_dots) || !IsUtf8(path)) {
    return InvalidArgument(Quoted(path), " is not of the form s3://BUCKET/PREFIX");
  }
  Address address{names[1], absl::StrJoin(names.begin() + 2, names.end(), "/")};
  if (address.key.size() > kMaxKeyBytes) {
    return InvalidArgument(Quoted(path), " is longer than the ", kMaxKeyBytes,
                           " bytes that S3 allows");
  }
  return address;
}

std::string FormOf(const Query& query) {
  return absl::StrJoin(query, "&", [](std::string* out, const auto& field) {
    absl::StrAppend(out, field.first, "=", PercentEncode(field.second));
  });
}

std::string UrlOf(const Address& address, const Query& query) {
  std::string url = CustomEndpoint("s3");
  if (url.empty() && FitsInHostName(address.bucket)) {
    url = absl::StrCat("https://", address.bucket, ".", AwsHost("s3"));
  } else {
    url = absl::StrCat(url.empty() ? "https://" + AwsHost("s3") : url, "/", address.bucket);
  }
  return absl::StrCat(url, "/", PercentEncode(address.key, "/"), query.empty() ? "" : "?",
                      FormOf(query));
}

std::string Region() {
  for (const char* name : {"AWS_REGION", "AWS_DEFAULT_REGION"}) {
    if (std::string region = Variable(name); !region.empty()) return region;
  }
  const std::string region = ReadProfile()["region"];
  return region.empty() ? "us-east-1" : region;
}

std::string CustomEndpoint(const std::string& service) {
  std::string url = Variable("AWS_ENDPOINT_URL_" + absl::AsciiStrToUpper(service));
  if (url.empty()) url = Variable("AWS_ENDPOINT_URL");
  if (url.empty()) url = ReadProfile()["endpoint_url"];
  return std::string(absl::StripSuffix(url, "/"));
}

std::string AwsHost(const std::string& service) {
  const std::string region = Region();
  return absl::StrCat(service, ".", region, ".amazonaws.com",
                      region.starts_with("cn-") ? ".cn" : "");
}

}  // namespace paramd::s3
