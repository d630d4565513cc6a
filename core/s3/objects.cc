#include "core/s3/objects.h"

#include <pugixml.hpp>
#include <set>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "absl/time/time.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::s3 {
namespace {

// Pairs of a reply's element and the query's field, which together lead to the next page.
using Markers = std::vector<std::pair<const char*, const char*>>;

// Calls `read` for each page of a listing, until that returns false.
absl::Status ReadPages(const std::filesystem::path& directory, Query query, const Markers& markers,
                       absl::FunctionRef<bool(pugi::xml_node page)> read) {
  while (true) {
    const absl::StatusOr<HttpReply> reply = Perform(
        {.verb = "list", .method = "GET", .path = directory, .is_on_bucket = true, .query = query});
    if (absl::IsNotFound(reply.status())) return FailedPrecondition(reply.status().message());
    RETURN_IF_ERROR(reply.status());
    pugi::xml_document xml;
    xml.load_buffer(reply->body.data(), reply->body.size());
    const pugi::xml_node page = xml.document_element();
    const Query last = query;
    for (const auto& [element, field] : markers) query[field] = page.child_value(element);
    const pugi::xml_node has_more = page.child("IsTruncated");
    // Taking such a reply for an empty listing would make jobs vanish.
    if (has_more.empty() || (has_more.text().as_bool() && query == last)) {
      return FailedPrecondition("cannot list ", Printable(directory), ": the reply is not S3's");
    }
    if (!read(page) || !has_more.text().as_bool()) return absl::OkStatus();
  }
}

absl::Status OkIfMissing(const absl::Status& status) {
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

}  // namespace

absl::StatusOr<Object> Get(const std::filesystem::path& path, std::size_t max_bytes, Retry retry) {
  ASSIGN_OR_RETURN(HttpReply reply, Perform({.verb = "read",
                                             .method = "GET",
                                             .path = path,
                                             .max_reply_bytes = max_bytes,
                                             .retry = retry}));
  if (reply.body.size() > max_bytes) {
    return absl::OutOfRangeError(
        absl::StrCat(Printable(path), " is larger than ", FormatBytes(max_bytes)));
  }
  return Object{std::move(reply.body), reply.header("etag")};
}

absl::StatusOr<Facts> Examine(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const HttpReply reply,
                   Perform({.verb = "examine", .method = "HEAD", .path = path}));
  Facts facts{.etag = reply.header("etag")};
  absl::Time modified;
  if (facts.etag.empty() || !absl::SimpleAtoi(reply.header("content-length"), &facts.bytes) ||
      !absl::ParseTime("%a, %d %b %Y %H:%M:%S GMT", reply.header("last-modified"), &modified,
                       nullptr)) {
    return FailedPrecondition("cannot examine ", Printable(path), ": the reply is not S3's");
  }
  facts.modified_unix_ns = absl::ToUnixNanos(modified);
  return facts;
}

absl::Status PutIfUnchanged(const std::filesystem::path& path, const std::string& content,
                            const std::string& etag, Retry retry) {
  absl::Status status =
      Perform({.verb = "write",
               .method = "PUT",
               .path = path,
               .headers = {etag.empty() ? "if-none-match: *" : "if-match: " + etag},
               .body = content,
               .retry = retry})
          .status();
  if (absl::IsNotFound(status)) return AlreadyExists(Printable(path), " was deleted meanwhile");
  if (!HasChanged(status)) return status;
  // The change may be an earlier try's, whose reply was lost.
  const absl::StatusOr<Object> found = Get(path, content.size(), retry);
  return found.ok() && found->content == content ? absl::OkStatus() : status;
}

absl::StatusOr<std::vector<std::string>> List(const std::filesystem::path& directory,
                                              Listing listing) {
  ASSIGN_OR_RETURN(const Address address, Address::Of(directory));
  const std::string prefix = address.prefix();
  Query query = {{"list-type", "2"}, {"prefix", prefix}};
  if (listing == Listing::kEntries) query["delimiter"] = "/";
  std::set<std::string> names;
  const auto add = [&](absl::string_view key) {
    // A console makes an empty object, whose name ends with a slash, to stand for a directory.
    if (absl::ConsumePrefix(&key, prefix) && !key.empty() && key.back() != '/') names.emplace(key);
  };
  RETURN_IF_ERROR(ReadPages(directory, query, {{"NextContinuationToken", "continuation-token"}},
                            [&](pugi::xml_node page) {
                              for (const pugi::xml_node file : page.children("Contents"))
                                add(file.child_value("Key"));
                              for (const pugi::xml_node folder : page.children("CommonPrefixes")) {
                                add(absl::StripSuffix(folder.child_value("Prefix"), "/"));
                              }
                              return listing != Listing::kAnyFile || names.empty();
                            }));
  return std::vector(names.begin(), names.end());
}

absl::StatusOr<std::vector<Upload>> ListUploads(const std::filesystem::path& directory) {
  ASSIGN_OR_RETURN(const Address address, Address::Of(directory));
  const std::string prefix = address.prefix();
  std::vector<Upload> uploads;
  const Markers markers = {{"NextKeyMarker", "key-marker"},
                           {"NextUploadIdMarker", "upload-id-marker"}};
  RETURN_IF_ERROR(ReadPages(
      directory, {{"prefix", prefix}, {"uploads", ""}}, markers, [&](pugi::xml_node page) {
        for (const pugi::xml_node upload : page.children("Upload")) {
          absl::string_view key = upload.child_value("Key");
          if (!absl::ConsumePrefix(&key, prefix)) continue;
          uploads.push_back(
              {absl::StrCat(directory.native(), "/", key), upload.child_value("UploadId")});
        }
        return true;
      }));
  return uploads;
}

absl::Status Abort(const Upload& upload, Retry retry) {
  return OkIfMissing(Perform({.verb = "abort the upload of",
                              .method = "DELETE",
                              .path = upload.path,
                              .query = {{"uploadId", upload.id}},
                              .retry = retry})
                         .status());
}

absl::Status Delete(const std::filesystem::path& path) {
  return OkIfMissing(Perform({.verb = "remove", .method = "DELETE", .path = path}).status());
}

}  // namespace paramd::s3
