// Exports from a snapshot's files, without a cluster.
#include <utility>

#include "client/export.h"
#include "client/export_source.h"
#include "client/snapshot_search.h"
#include "core/status.h"
#include "core/storage.h"
#include "core/text.h"

namespace paramd::client {
namespace {

class SnapshotSource final : public ExportSource {
 public:
  SnapshotSource(FoundSnapshot& found, const ExportOptions& options)
      : found_(found), options_(options) {}

  absl::Status WithOneVersion(const Body& body) override {
    return body(found_.reader.manifest().spec(), found_.reader.manifest().state());
  }

  bool has_weights() const override { return false; }

  // The first read verifies the files, so an export that is refused anyway does not wait for that.
  absl::Status Read(const std::vector<TensorData>& into) override {
    if (!std::exchange(is_verified_, true)) RETURN_IF_ERROR(Verify());
    for (const TensorData& data : into) {
      RETURN_IF_ERROR(found_.reader.Read(data.tensor, data.part, data.memory.view));
    }
    return absl::OkStatus();
  }

  // Transformers' Trainer saves its tokenizer in each checkpoint, even if the job has none.
  absl::StatusOr<Tokenizer> ReadTokenizer(const v1::JobSpec& spec) override {
    ASSIGN_OR_RETURN(Tokenizer own, ExportSource::ReadTokenizer(spec));
    if ((own.files.empty() || own.is_guess) && found_.checkpoint) {
      absl::StatusOr<JobFiles> saved = ReadTokenizerFolder(*found_.checkpoint);
      if (saved.ok()) return Tokenizer{.files = *std::move(saved)};
    }
    return own;
  }

 private:
  absl::Status Verify() {
    std::uint64_t done = 0;
    const std::uint64_t total = found_.reader.manifest().info().bytes();
    return found_.reader.Verify([&](std::uint64_t bytes) {
      done += bytes;
      if (options_.verifying) options_.verifying(done, std::max(done, total));
      return options_.interrupt ? options_.interrupt() : absl::OkStatus();
    });
  }

  FoundSnapshot& found_;
  const ExportOptions& options_;
  bool is_verified_ = false;
};

}  // namespace

absl::StatusOr<ExportResult> ExportSnapshot(const SnapshotLocation& location,
                                            const std::filesystem::path& directory,
                                            const ExportOptions& options) {
  ASSIGN_OR_RETURN(FoundSnapshot found, FindSnapshot(location));
  const v1::Manifest& manifest = found.reader.manifest();
  if (location.created_unix_ms && location.created_unix_ms != manifest.info().created_unix_ms()) {
    return FailedPrecondition(Printable(found.manifest), " is another cluster's snapshot");
  }
  SnapshotSource source(found, options);
  absl::StatusOr<ExportResult> result = ExportFrom(source, directory, options);
  if (result.ok()) {
    result->job = manifest.job();
    result->snapshot = manifest.info().name();
  } else if (!StorageOf(found.manifest).Exists(found.manifest).value_or(true)) {
    return Aborted("snapshot ", Quoted(manifest.info().name()), " was deleted during the export; ",
                   "export a named one, which the cluster never deletes by itself");
  }
  return result;
}

}  // namespace paramd::client
