#include "core/s3/http.h"

#include <curl/curl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <memory>
#include <utility>

#include "absl/strings/ascii.h"
#include "core/mutex.h"
#include "core/s3/settings.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::s3 {
namespace {

using CurlLong = long;  // NOLINT(google-runtime-int): it is what libcurl's options take.

constexpr CurlLong kConnectSeconds = 5;
constexpr std::chrono::seconds kLongestStall(20);
constexpr CurlLong kNearbySeconds = 2;
constexpr CurlLong kBufferBytes = 512 * kKiB;

// A handle keeps its connections open, so idle ones are kept.
class Handles {
 public:
  static Handles& Get() {
    static auto* const kHandles = new Handles();
    return *kHandles;
  }

  // Returns null if there is no memory for one.
  CURL* Take() {
    const MutexLock lock(mutex_);
    // A forked child must neither use nor close its parent's connections.
    if (std::exchange(process_, getpid()) != getpid()) idle_.clear();
    if (idle_.empty()) return curl_easy_init();
    CURL* const handle = idle_.back();
    idle_.pop_back();
    return handle;
  }

  static void Return(CURL* handle) {
    curl_easy_reset(handle);
    Handles& self = Get();
    const MutexLock lock(self.mutex_);
    if (self.idle_.size() < kMostIdle) return self.idle_.push_back(handle);
    curl_easy_cleanup(handle);
  }

 private:
  static constexpr std::size_t kMostIdle = 16;

  Handles() { curl_global_init(CURL_GLOBAL_DEFAULT); }

  Mutex mutex_;
  pid_t process_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<CURL*> idle_ ABSL_GUARDED_BY(mutex_);
};

struct Transfer {
  CURL* handle;
  const HttpRequest& request;
  std::size_t sent = 0;
  std::string received;
  bool is_too_large = false;
  curl_off_t moved = 0;
  std::chrono::steady_clock::time_point moved_at = std::chrono::steady_clock::now();
};

// S3 sends a space every few seconds while it completes an upload. That is below any speed that
// curl's own limit could allow.
int EndIfStalled(Transfer* transfer, curl_off_t /*to_receive*/, curl_off_t received,
                 curl_off_t /*to_send*/, curl_off_t sent) {
  const auto now = std::chrono::steady_clock::now();
  if (std::exchange(transfer->moved, received + sent) != received + sent) transfer->moved_at = now;
  return now - transfer->moved_at > kLongestStall ? 1 : 0;
}

std::size_t SupplyBody(char* into, std::size_t size, std::size_t count, Transfer* transfer) {
  const std::size_t copied = transfer->request.body.copy(into, size * count, transfer->sent);
  transfer->sent += copied;
  return copied;
}

// curl starts again by itself if a kept connection turns out to be closed.
int RewindBody(Transfer* transfer, curl_off_t offset, int /*origin*/) {
  transfer->sent = static_cast<std::size_t>(offset);
  return CURL_SEEKFUNC_OK;
}

std::size_t TakeReply(const char* bytes, std::size_t size, std::size_t count, Transfer* transfer) {
  // An error's text may be longer than the content that was asked for.
  const std::size_t most = std::max<std::size_t>(transfer->request.max_reply_bytes, 64 * kKiB);
  curl_off_t expected = 0;
  curl_easy_getinfo(transfer->handle, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &expected);
  transfer->is_too_large =
      std::cmp_greater(expected, most) || transfer->received.size() + (size * count) > most;
  if (transfer->is_too_large) return 0;
  if (expected > 0) transfer->received.reserve(static_cast<std::size_t>(expected));
  transfer->received.append(bytes, size * count);
  return size * count;
}

void Configure(CURL* curl, const HttpRequest& request) {
  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, CurlLong{CURL_HTTP_VERSION_1_1});
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "paramd/" PARAMD_VERSION);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, CurlLong{1});
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, kBufferBytes);
  curl_easy_setopt(curl, CURLOPT_UPLOAD_BUFFERSIZE, kBufferBytes);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, CurlLong{0});
  if (const std::string bundle = Variable("AWS_CA_BUNDLE"); !bundle.empty()) {
    curl_easy_setopt(curl, CURLOPT_CAINFO, bundle.c_str());
  }
  if (request.is_to_this_host) {
    curl_easy_setopt(curl, CURLOPT_NOPROXY, "*");
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, kNearbySeconds);
  }
  if (request.signer) {
    const std::string scope = absl::StrCat("aws:amz:", request.signer->region, ":s3");
    curl_easy_setopt(curl, CURLOPT_AWS_SIGV4, scope.c_str());
    curl_easy_setopt(curl, CURLOPT_USERNAME, request.signer->key_id.c_str());
    curl_easy_setopt(curl, CURLOPT_PASSWORD, request.signer->secret.c_str());
  }
  curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, request.method.c_str());
  if (request.method == "HEAD") curl_easy_setopt(curl, CURLOPT_NOBODY, CurlLong{1});
  if (request.method == "PUT" || request.method == "POST") {
    curl_easy_setopt(curl, CURLOPT_UPLOAD, CurlLong{1});
    curl_easy_setopt(curl, CURLOPT_INFILESIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
  }
}

bool MayPass(CURLcode code) {
  constexpr std::array kLasting = {CURLE_UNSUPPORTED_PROTOCOL, CURLE_URL_MALFORMAT,
                                   CURLE_PEER_FAILED_VERIFICATION, CURLE_SSL_CACERT_BADFILE};
  return std::ranges::count(kLasting, code) == 0;
}

}  // namespace

absl::StatusOr<HttpReply> Send(const HttpRequest& request) {
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers(nullptr, curl_slist_free_all);
  for (const std::string& header : request.headers) {
    headers.reset(curl_slist_append(headers.release(), header.c_str()));
  }
  std::array<char, CURL_ERROR_SIZE> error{};
  const std::unique_ptr<CURL, decltype(&Handles::Return)> handle(Handles::Get().Take(),
                                                                 Handles::Return);
  CURL* const curl = handle.get();
  if (curl == nullptr) return ResourceExhausted("libcurl cannot start");
  Transfer transfer{curl, request};
  Configure(curl, request);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, error.data());
  curl_easy_setopt(curl, CURLOPT_READFUNCTION, SupplyBody);
  curl_easy_setopt(curl, CURLOPT_SEEKFUNCTION, RewindBody);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, TakeReply);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, EndIfStalled);
  for (const CURLoption data :
       {CURLOPT_XFERINFODATA, CURLOPT_READDATA, CURLOPT_SEEKDATA, CURLOPT_WRITEDATA}) {
    curl_easy_setopt(curl, data, &transfer);
  }

  const CURLcode code = curl_easy_perform(curl);
  if (transfer.is_too_large) {
    return absl::OutOfRangeError("it is larger than " + FormatBytes(request.max_reply_bytes));
  }
  if (code == CURLE_ABORTED_BY_CALLBACK)
    return Unavailable("the server was silent for ", kLongestStall.count(), " s");
  if (code != CURLE_OK) {
    const std::string why = Printable(error[0] != '\0' ? error.data() : curl_easy_strerror(code));
    return MayPass(code) ? Unavailable(why) : FailedPrecondition(why);
  }
  CurlLong status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  HttpReply reply{.status = static_cast<int>(status), .body = std::move(transfer.received)};
  for (curl_header* each = nullptr;
       (each = curl_easy_nextheader(curl, CURLH_HEADER, -1, each)) != nullptr;) {
    reply.headers[absl::AsciiStrToLower(each->name)] = each->value;
  }
  return reply;
}

}  // namespace paramd::s3
