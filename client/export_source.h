// Where an export's tensors come from: a live job or a snapshot. All else is the same for both.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/export.h"
#include "client/export_tokenizer.h"

namespace paramd::client {

class ExportSource {
 public:
  using Body = std::function<absl::Status(const v1::JobSpec& spec, const v1::JobState& state)>;

  virtual ~ExportSource() = default;

  // Calls `body` once. Fails unless all that it read belongs to the state that it was given.
  virtual absl::Status WithOneVersion(const Body& body) = 0;

  // Whether Read takes a WEIGHT, besides a MASTER.
  virtual bool has_weights() const = 0;
  virtual absl::Status Read(const std::vector<TensorData>& into) = 0;

  // The default returns the tokenizer that the job carries.
  virtual absl::StatusOr<Tokenizer> ReadTokenizer(const v1::JobSpec& spec);
};

absl::StatusOr<ExportResult> ExportFrom(ExportSource& source,
                                        const std::filesystem::path& directory,
                                        const ExportOptions& options);

// Stages the text files, and the tokenizer that the options or else `own` give. Returns what the
// user must be told.
absl::StatusOr<std::vector<std::string>> StageTexts(
    const std::map<std::string, std::string>& texts,
    absl::FunctionRef<absl::StatusOr<Tokenizer>()> own, const ExportOptions& options,
    ExportFolder& folder);

// Returns the tokenizer that a live job carries. It holds the job meanwhile.
absl::StatusOr<Tokenizer> ReadTokenizer(Job& job);

}  // namespace paramd::client
