// Exports from the shards' memory.
#include "client/export.h"
#include "client/export_source.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::client {
namespace {

class LiveSource final : public ExportSource {
 public:
  explicit LiveSource(Job& job) : job_(job) {}

  absl::Status WithOneVersion(const Body& body) override {
    return job_.WhileHeld([&] {
      const std::uint64_t revision = job_.revision();
      ASSIGN_OR_RETURN(const v1::JobState state, job_.ReadState());
      RETURN_IF_ERROR(body(job_.spec(), state));
      // A hold cannot keep a job from going back to its last snapshot when a shard is lost.
      if (job_.revision() == revision && job_.step() == state.step()) return absl::OkStatus();
      return Aborted("job ", Quoted(job_.name()), " changed during the export; export it again");
    });
  }

  bool has_weights() const override { return true; }
  absl::Status Read(const std::vector<TensorData>& into) override { return job_.Read(into); }

 private:
  Job& job_;
};

}  // namespace

absl::StatusOr<ExportResult> Export(Job& job, const std::filesystem::path& directory,
                                    const ExportOptions& options) {
  LiveSource source(job);
  ASSIGN_OR_RETURN(ExportResult result, ExportFrom(source, directory, options));
  result.job = job.name();
  return result;
}

absl::StatusOr<Tokenizer> ReadTokenizer(Job& job) {
  LiveSource source(job);
  Tokenizer tokenizer;
  RETURN_IF_ERROR(job.WhileHeld([&]() -> absl::Status {
    ASSIGN_OR_RETURN(tokenizer, source.ReadTokenizer(job.spec()));
    return absl::OkStatus();
  }));
  return tokenizer;
}

}  // namespace paramd::client
