#include "core/s3/upload.h"

#include <algorithm>
#include <pugixml.hpp>
#include <sstream>
#include <utility>
#include <vector>

#include "core/limits.h"
#include "core/s3/objects.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::s3 {
namespace {

constexpr std::uint64_t kMostParts = 10'000;
constexpr std::uint64_t kLargestObject = 5 * 1024 * kGiB;
constexpr std::uint64_t kUsualPartBytes = 8 * kMiB;  // S3 asks for at least 5 MiB.
// One connection to S3 moves under 100 MB/s.
constexpr std::size_t kUploadThreads = 8;

std::string_view AsText(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// An object that is smaller than a part is sent in one request, by Finish.
class ObjectSink final : public Sink {
 public:
  ObjectSink(std::filesystem::path path, std::uint64_t bytes, std::uint64_t part_bytes)
      : upload_{std::move(path)},
        bytes_(bytes),
        part_bytes_(part_bytes),
        etags_((bytes + part_bytes - 1) / part_bytes) {}

  // If this fails, RemoveUnfinished finds the upload later.
  ~ObjectSink() override {
    if (!upload_.id.empty()) Abort(upload_, Retry::kNo).IgnoreError();
  }

  absl::Status Start() {
    if (bytes_ < part_bytes_) return absl::OkStatus();
    ASSIGN_OR_RETURN(const HttpReply reply, Perform({.verb = "create",
                                                     .method = "POST",
                                                     .path = upload_.path,
                                                     .query = {{"uploads", ""}}}));
    pugi::xml_document xml;
    xml.load_buffer(reply.body.data(), reply.body.size());
    upload_.id = xml.document_element().child_value("UploadId");
    if (!upload_.id.empty()) return absl::OkStatus();
    return FailedPrecondition("cannot create ", Printable(upload_.path), ": the reply is not S3's");
  }

  Pace pace() const override {
    return {.part_bytes = part_bytes_, .threads = kUploadThreads, .queued_parts = kUploadThreads};
  }

  absl::Status WritePart(std::uint64_t offset, std::span<const std::byte> bytes) override {
    const std::uint64_t index = offset / part_bytes_;
    if (offset + bytes.size() > bytes_) {
      return InvalidArgument(Printable(upload_.path), " was given more than ", bytes_, " bytes");
    }
    ASSIGN_OR_RETURN(
        const HttpReply reply,
        Perform({.verb = "write",
                 .method = "PUT",
                 .path = upload_.path,
                 .query = {{"partNumber", absl::StrCat(index + 1)}, {"uploadId", upload_.id}},
                 .body = AsText(bytes)}));
    etags_[index] = reply.header("etag");
    return absl::OkStatus();
  }

  absl::Status Finish(std::span<const std::byte> rest) override {
    if (upload_.id.empty()) {
      return Perform({.verb = "write", .method = "PUT", .path = upload_.path, .body = AsText(rest)})
          .status();
    }
    if (!rest.empty()) RETURN_IF_ERROR(WritePart(bytes_ - rest.size(), rest));
    const std::string parts = ListOfParts();
    absl::Status status = Perform({.verb = "finish",
                                   .method = "POST",
                                   .path = upload_.path,
                                   .query = {{"uploadId", upload_.id}},
                                   .headers = {"content-type: application/xml"},
                                   .body = parts})
                              .status();
    // The upload is gone if an earlier try has completed it, and its reply was lost.
    const bool is_complete =
        status.ok() ||
        (absl::IsNotFound(status) && Examine(upload_.path).value_or(Facts()).bytes == bytes_);
    if (!is_complete) return status;
    upload_.id.clear();
    return absl::OkStatus();
  }

 private:
  std::string ListOfParts() const {
    pugi::xml_document xml;
    pugi::xml_node list = xml.append_child("CompleteMultipartUpload");
    for (std::size_t index = 0; index < etags_.size(); ++index) {
      pugi::xml_node part = list.append_child("Part");
      part.append_child("PartNumber").text() = index + 1;
      part.append_child("ETag").text() = etags_[index].c_str();
    }
    std::ostringstream text;
    xml.save(text, "", pugi::format_raw);
    return text.str();
  }

  Upload upload_;
  const std::uint64_t bytes_;
  const std::uint64_t part_bytes_;
  std::vector<std::string> etags_;  // Each is set by the thread that writes its part.
};

}  // namespace

absl::StatusOr<std::uint64_t> PartBytesFor(std::uint64_t object_bytes) {
  if (object_bytes > kLargestObject) {
    return FailedPrecondition("it would have ", FormatBytes(object_bytes),
                              ", but S3 takes at most ", FormatBytes(kLargestObject),
                              "; use more shards");
  }
  return std::max(kUsualPartBytes, ((object_bytes / kMostParts / kMiB) + 1) * kMiB);
}

absl::StatusOr<std::unique_ptr<Sink>> StartUpload(const std::filesystem::path& path,
                                                  std::uint64_t bytes) {
  const absl::StatusOr<std::uint64_t> part_bytes = PartBytesFor(bytes);
  RETURN_IF_ERROR(Annotate(part_bytes.status(), "cannot create " + Printable(path)));
  auto sink = std::make_unique<ObjectSink>(path, bytes, *part_bytes);
  RETURN_IF_ERROR(sink->Start());
  return sink;
}

}  // namespace paramd::s3
