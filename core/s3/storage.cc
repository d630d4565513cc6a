#include "core/s3/storage.h"

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "core/s3/download.h"
#include "core/s3/objects.h"
#include "core/s3/upload.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::s3 {
namespace {

// Some servers accept the conditions of a write, and ignore them.
absl::Status TryConditions(const std::filesystem::path& path) {
  RETURN_IF_ERROR(PutIfUnchanged(path, "first", ""));
  const absl::Cleanup remove = [&] { Delete(path).IgnoreError(); };
  ASSIGN_OR_RETURN(const Facts first, Examine(path));
  RETURN_IF_ERROR(PutIfUnchanged(path, "second", first.etag));
  for (const std::string& stale : {std::string(), first.etag}) {
    absl::Status status = PutIfUnchanged(path, "third", stale);
    if (status.ok()) return FailedPrecondition("the server ignores If-Match or If-None-Match");
    if (!HasChanged(status)) return status;
  }
  return Delete(path);
}

class Buckets final : public Storage {
 public:
  bool is_file_system() const override { return false; }

  absl::Status Probe(const Path& root) const override {
    absl::Status status = ListUploads(root).status();
    if (status.ok()) status = TryConditions(root / (kTemporaryPrefix + RandomHex()));
    return Annotate(status, Quoted(root) + " cannot hold snapshots");
  }

  absl::StatusOr<std::unique_ptr<Source>> Open(const Path& path) const override {
    return OpenObject(path);
  }

  absl::StatusOr<std::string> ReadFile(const Path& path, std::size_t max_bytes) const override {
    ASSIGN_OR_RETURN(Object object, Get(path, max_bytes));
    return std::move(object.content);
  }

  absl::StatusOr<std::vector<std::string>> ListDirectory(const Path& path) const override {
    return List(path, Listing::kEntries);
  }

  // The listing comes first, since its errors have a text, and those of HEAD do not.
  absl::StatusOr<bool> Exists(const Path& path) const override {
    ASSIGN_OR_RETURN(const Address address, Address::Of(path));
    ASSIGN_OR_RETURN(const std::vector<std::string> below, List(path, Listing::kAnyFile));
    if (!below.empty() || address.key.empty()) return !below.empty();
    const absl::Status status = Examine(path).status();
    if (!absl::IsNotFound(status)) RETURN_IF_ERROR(status);
    return status.ok();
  }

  absl::StatusOr<std::unique_ptr<Sink>> Create(const Path& path,
                                               std::uint64_t bytes) const override {
    return StartUpload(path, bytes);
  }

  absl::Status WriteFileAtomically(const Path& path, const std::string& content,
                                   const Permit& permit) const override {
    const absl::StatusOr<Facts> old = Examine(path);
    if (!absl::IsNotFound(old.status())) RETURN_IF_ERROR(old.status());
    if (permit) RETURN_IF_ERROR(permit());
    return PutIfUnchanged(path, content, old.ok() ? old->etag : "");
  }

  absl::Status CreateDirectories(const Path& /*path*/, Visibility /*visibility*/) const override {
    return absl::OkStatus();
  }
  absl::Status SyncDirectory(const Path& /*path*/) const override { return absl::OkStatus(); }

  absl::Status Remove(const Path& path) const override {
    ASSIGN_OR_RETURN(const Address address, Address::Of(path));
    ASSIGN_OR_RETURN(const std::vector<std::string> below, List(path, Listing::kTree));
    for (const std::string& name : below)
      RETURN_IF_ERROR(Delete(absl::StrCat(path.native(), "/", name)));
    // Without a key, the request would delete the bucket.
    return below.empty() && !address.key.empty() ? Delete(path) : absl::OkStatus();
  }

  // S3 charges for the parts of an upload until it is aborted.
  absl::Status RemoveUnfinished(const Path& directory, const Permit& permit) const override {
    ASSIGN_OR_RETURN(const std::vector<Upload> uploads, ListUploads(directory));
    if (!uploads.empty() && permit) RETURN_IF_ERROR(permit());
    for (const Upload& upload : uploads) RETURN_IF_ERROR(Abort(upload));
    return absl::OkStatus();
  }
};

}  // namespace

const Storage& TheStorage() {
  static const auto* const kBuckets = new Buckets();
  return *kBuckets;
}

}  // namespace paramd::s3
