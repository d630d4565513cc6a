#include "core/s3/credentials.h"

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <pugixml.hpp>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "core/file.h"
#include "core/mutex.h"
#include "core/s3/address.h"
#include "core/s3/http.h"
#include "core/s3/settings.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::s3 {
namespace {

constexpr absl::Duration kRenewAhead = absl::Minutes(5);
constexpr absl::Duration kBetweenRenewals = absl::Seconds(30);

absl::StatusOr<std::string> ReadToken(const std::string& path) {
  const absl::StatusOr<std::string> text = ReadFile(path, kMiB);
  // NOT_FOUND would be taken for that of an object.
  if (!text.ok()) return FailedPrecondition(text.status().message());
  return std::string(absl::StripAsciiWhitespace(*text));
}

absl::StatusOr<std::string> Fetch(const HttpRequest& request) {
  const std::string context = "getting credentials from " + Printable(request.url);
  absl::StatusOr<HttpReply> reply = Send(request);
  RETURN_IF_ERROR(Annotate(reply.status(), context));
  if (reply->status == 200) return std::move(reply->body);
  const std::string why = absl::StrCat(context, ": HTTP ", reply->status, " ", Quoted(reply->body));
  // STS sends these with 400, and AWS's own libraries try again after them.
  constexpr std::array kPassingErrors = {"IDPCommunicationError", "InvalidIdentityToken",
                                         "Throttling"};
  const auto says = [&](const char* code) { return absl::StrContains(reply->body, code); };
  const bool may_pass =
      reply->status >= 500 || reply->status == 429 || std::ranges::any_of(kPassingErrors, says);
  return may_pass ? Unavailable(why) : PermissionDenied(why);
}

absl::StatusOr<Credentials> Issued(Credentials credentials, const std::string& expiry) {
  if (credentials.key_id.empty() ||
      !absl::ParseTime(absl::RFC3339_full, expiry, &credentials.expiry, nullptr)) {
    return FailedPrecondition("the service that should issue credentials has sent something else");
  }
  return credentials;
}

absl::StatusOr<Credentials> FetchJson(const HttpRequest& request) {
  ASSIGN_OR_RETURN(const std::string text, Fetch(request));
  const auto json = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  const auto field = [&](const char* name) {
    return json.contains(name) && json[name].is_string() ? json[name].get<std::string>() : "";
  };
  return Issued({field("AccessKeyId"), field("SecretAccessKey"), field("Token")},
                field("Expiration"));
}

// Kubernetes' service accounts use this.
absl::StatusOr<Credentials> FromWebIdentity() {
  ASSIGN_OR_RETURN(const std::string token, ReadToken(Variable("AWS_WEB_IDENTITY_TOKEN_FILE")));
  const std::string session = Variable("AWS_ROLE_SESSION_NAME");
  const std::string form = FormOf({{"Action", "AssumeRoleWithWebIdentity"},
                                   {"RoleArn", Variable("AWS_ROLE_ARN")},
                                   {"RoleSessionName", session.empty() ? "paramd" : session},
                                   {"Version", "2011-06-15"},
                                   {"WebIdentityToken", token}});
  const std::string endpoint = CustomEndpoint("sts");
  ASSIGN_OR_RETURN(const std::string text,
                   Fetch({.method = "POST",
                          .url = endpoint.empty() ? "https://" + AwsHost("sts") : endpoint,
                          .headers = {"content-type: application/x-www-form-urlencoded"},
                          .body = form}));
  pugi::xml_document xml;
  xml.load_buffer(text.data(), text.size());
  const pugi::xml_node found =
      xml.document_element().first_element_by_path("AssumeRoleWithWebIdentityResult/Credentials");
  return Issued({found.child_value("AccessKeyId"), found.child_value("SecretAccessKey"),
                 found.child_value("SessionToken")},
                found.child_value("Expiration"));
}

std::string ContainerUrl() {
  const std::string path = Variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
  return path.empty() ? Variable("AWS_CONTAINER_CREDENTIALS_FULL_URI")
                      : "http://169.254.170.2" + path;
}

// ECS and EKS's Pod Identity use this.
absl::StatusOr<Credentials> FromContainer() {
  std::string token = Variable("AWS_CONTAINER_AUTHORIZATION_TOKEN");
  if (const std::string file = Variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"); !file.empty()) {
    ASSIGN_OR_RETURN(token, ReadToken(file));
  }
  HttpRequest request{.url = ContainerUrl(), .is_to_this_host = true};
  if (!token.empty()) request.headers = {"authorization: " + token};
  return FetchJson(request);
}

absl::StatusOr<Credentials> FromInstance() {
  const std::string named = Variable("AWS_EC2_METADATA_SERVICE_ENDPOINT");
  const std::string host(named.empty() ? "http://169.254.169.254" : absl::StripSuffix(named, "/"));
  ASSIGN_OR_RETURN(const std::string token,
                   Fetch({.method = "PUT",
                          .url = host + "/latest/api/token",
                          .headers = {"x-aws-ec2-metadata-token-ttl-seconds: 60"},
                          .is_to_this_host = true}));
  HttpRequest request{.url = host + "/latest/meta-data/iam/security-credentials/",
                      .headers = {"x-aws-ec2-metadata-token: " + token},
                      .is_to_this_host = true};
  ASSIGN_OR_RETURN(const std::string role, Fetch(request));
  absl::StrAppend(&request.url, absl::StripAsciiWhitespace(role));
  return FetchJson(request);
}

// The credentials that a service has issued last.
class Keeper {
 public:
  using Issuer = absl::StatusOr<Credentials> (*)();

  static Keeper& Get() {
    static auto* const kKeeper = new Keeper();
    return *kKeeper;
  }

  absl::StatusOr<Credentials> From(Issuer issuer) {
    const MutexLock lock(mutex_);
    const absl::Time now = absl::Now();
    const bool are_valid = issuer == issuer_ && now < kept_.expiry;
    if (are_valid && now < renew_at_) return kept_;
    absl::StatusOr<Credentials> fresh = issuer();
    if (!fresh.ok() && !are_valid) return fresh;
    if (fresh.ok()) kept_ = *std::move(fresh);
    issuer_ = issuer;
    renew_at_ = std::max(kept_.expiry - kRenewAhead, now + kBetweenRenewals);
    return kept_;
  }

  bool HasHeardFrom(Issuer issuer) {
    const MutexLock lock(mutex_);
    return issuer == issuer_;
  }

  void Forget() {
    const MutexLock lock(mutex_);
    kept_.expiry = absl::InfinitePast();
  }

 private:
  Mutex mutex_;
  Issuer issuer_ ABSL_GUARDED_BY(mutex_) = nullptr;
  Credentials kept_ ABSL_GUARDED_BY(mutex_);
  absl::Time renew_at_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<Credentials> FindCredentials() {
  if (std::string key_id = Variable("AWS_ACCESS_KEY_ID"); !key_id.empty()) {
    return Credentials{std::move(key_id), Variable("AWS_SECRET_ACCESS_KEY"),
                       Variable("AWS_SESSION_TOKEN")};
  }
  // Going on after either error would use another identity than the one that was asked for.
  std::map<std::string, std::string> profile = ReadProfile();
  if (const std::string name = Variable("AWS_PROFILE"); !name.empty() && profile.empty()) {
    return FailedPrecondition("AWS_PROFILE is ", Quoted(name), ", but there is no such profile");
  }
  for (const char* key : {"role_arn", "sso_session", "sso_start_url", "credential_process"}) {
    if (!profile.contains(key)) continue;
    return FailedPrecondition("the AWS profile has ", key,
                              ", which paramd does not support; set "
                              "what `aws configure export-credentials --format env` prints");
  }
  if (!profile["aws_access_key_id"].empty()) {
    return Credentials{profile["aws_access_key_id"], profile["aws_secret_access_key"],
                       profile["aws_session_token"]};
  }
  Keeper& keeper = Keeper::Get();
  if (!Variable("AWS_WEB_IDENTITY_TOKEN_FILE").empty()) return keeper.From(FromWebIdentity);
  if (!ContainerUrl().empty()) return keeper.From(FromContainer);
  std::string why = "there are no AWS credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
  if (!absl::EqualsIgnoreCase(Variable("AWS_EC2_METADATA_DISABLED"), "true")) {
    absl::StatusOr<Credentials> found = keeper.From(FromInstance);
    // Only a machine that has answered before is worth more tries.
    if (keeper.HasHeardFrom(FromInstance)) return found;
    absl::StrAppend(&why, " (", found.status().message(), ")");
  }
  return FailedPrecondition(why);
}

void ForgetCredentials() { Keeper::Get().Forget(); }

}  // namespace paramd::s3
