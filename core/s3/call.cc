#include "core/s3/call.h"

#include <openssl/sha.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <optional>
#include <pugixml.hpp>
#include <thread>
#include <utility>

#include "absl/strings/escaping.h"
#include "core/random.h"
#include "core/s3/credentials.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::s3 {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kFirstPause(50);
constexpr milliseconds kLongestPause(5000);
constexpr milliseconds kLongestRetrying(30'000);

// As in AWS's SDKs, the signature covers the body only where TLS does not protect it.
std::string ContentHash(const HttpRequest& request) {
  if (request.url.starts_with("https://") && !request.body.empty()) return "UNSIGNED-PAYLOAD";
  std::array<unsigned char, SHA256_DIGEST_LENGTH> hash{};
  SHA256(reinterpret_cast<const unsigned char*>(request.body.data()), request.body.size(),
         hash.data());
  return absl::BytesToHexString({reinterpret_cast<const char*>(hash.data()), hash.size()});
}

absl::Status StatusOf(const Call& call, const HttpReply& reply) {
  // The completion of an upload may begin with 200, and end with an error.
  const bool seems_good = reply.status / 100 == 2;
  if (seems_good && call.method != "POST") return absl::OkStatus();
  pugi::xml_document xml;
  const bool is_xml = xml.load_buffer(reply.body.data(), reply.body.size());
  const pugi::xml_node error = xml.child("Error");
  if (seems_good && is_xml && error.empty()) return absl::OkStatus();

  const std::string code = error.child_value("Code");
  std::string why = code.empty() ? absl::StrCat("HTTP ", reply.status)
                                 : Printable(code + ": " + error.child_value("Message"));
  const std::string region = reply.header("x-amz-bucket-region");
  if (!region.empty() && region != Region()) {
    return FailedPrecondition(why, "; set AWS_REGION to the bucket's ", Quoted(region));
  }
  if (code == "ExpiredToken" || code == "TokenRefreshRequired") {
    ForgetCredentials();
    return Unavailable(why);
  }
  constexpr std::array kPassingStatuses = {408, 429, 500, 502, 503, 504};
  constexpr std::array kPassingCodes = {"BadDigest",        "ConditionalRequestConflict",
                                        "IncompleteBody",   "InternalError",
                                        "OperationAborted", "RequestTimeout",
                                        "SlowDown",         "XAmzContentSHA256Mismatch"};
  if (std::ranges::count(kPassingStatuses, reply.status) > 0 ||
      std::ranges::count(kPassingCodes, code) > 0 || (seems_good && !is_xml)) {
    return Unavailable(why);
  }
  if (reply.status == 404 && code != "NoSuchBucket") return NotFound(why);
  if (reply.status == 412) return AlreadyExists("it has changed meanwhile");
  return reply.status == 403 ? PermissionDenied(why) : FailedPrecondition(why);
}

absl::StatusOr<HttpReply> Try(const Call& call, const Address& address) {
  ASSIGN_OR_RETURN(const Credentials credentials, FindCredentials());
  HttpRequest request{
      .method = call.method,
      .url = UrlOf(call.is_on_bucket ? address.whole_bucket() : address, call.query),
      .headers = call.headers,
      .body = call.body,
      .max_reply_bytes = call.max_reply_bytes,
      .signer = {{Region(), credentials.key_id, credentials.secret}}};
  request.headers.push_back("x-amz-content-sha256: " + ContentHash(request));
  if (!credentials.token.empty())
    request.headers.push_back("x-amz-security-token: " + credentials.token);
  ASSIGN_OR_RETURN(HttpReply reply, Send(request));
  RETURN_IF_ERROR(StatusOf(call, reply));
  return reply;
}

}  // namespace

absl::StatusOr<HttpReply> Perform(const Call& call) {
  ASSIGN_OR_RETURN(const Address address, Address::Of(call.path));
  const std::string context =
      absl::StrCat("cannot ", call.verb, " s3://", address.bucket, "/", Printable(address.key));
  std::optional<std::chrono::steady_clock::time_point> deadline;
  for (milliseconds pause = kFirstPause;; pause = std::min(2 * pause, kLongestPause)) {
    absl::StatusOr<HttpReply> reply = Try(call, address);
    if (reply.ok()) return reply;
    if (!absl::IsUnavailable(reply.status())) return Annotate(reply.status(), context);
    const auto now = std::chrono::steady_clock::now();
    if (!deadline) deadline = now + kLongestRetrying;
    if (call.retry == Retry::kNo || now + pause > *deadline) {
      return Annotate(absl::InternalError(reply.status().message()), context);
    }
    // The jitter keeps shards that were throttled together from coming back together.
    std::this_thread::sleep_for(pause * (50 + (RandomId() % 50)) / 100);
  }
}

}  // namespace paramd::s3
