// Finds a tokenizer's files, and decides what an export does with them.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/export_folder.h"
#include "core/job_files.h"

namespace paramd::client {

struct Tokenizer {
  JobFiles files;
  // The files were found beside the pretrained model, so the script may have used others.
  bool is_guess = false;
  // Where a guess was found, or why there are no files. Empty if the model needs no tokenizer.
  std::string note;
};

// Reads the files of a tokenizer or a processor from a folder that Transformers has saved, and
// leaves the others. Fails with NOT_FOUND unless the folder has a whole one.
absl::StatusOr<JobFiles> ReadTokenizerFolder(const std::filesystem::path& folder);

// Replaces the folder's tokenizer, unless the new one is absent or a guess. Call it after the
// export's other texts are staged. Returns what the user must be told.
//
// A tokenizer is unfit if it is damaged, or if even without added tokens it has more than `config`,
// the text of a config.json, allows. That is an error if it `is_needed`, and otherwise it is left
// out.
absl::StatusOr<std::vector<std::string>> StageTokenizer(Tokenizer tokenizer,
                                                        const std::string& config, bool is_needed,
                                                        ExportFolder& folder);

}  // namespace paramd::client
