// What an export calls a job's tensors, and which text files it writes beside them.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/export.h"

namespace paramd::client {

// This one of JobSpec.export_files is not written. It is a JSON object that tells an export what
// only the trainer could know. Every key is optional:
//
//   prefix     The model lies in a wrapper, which puts this before each name.
//   omitted    The names that the wrapped model's loader ties itself.
//   adapter    Maps the names of a PEFT adapter's tensors to those in its file.
//   texts      Replaces the other export files, if `prefix` or `adapter` is applied.
//   obstacle   Why the job's adapter cannot be written by itself.
//   tokenizer  {"is_guess", "note"}, as in client/export_tokenizer.h.
inline constexpr const char* kExportHintsName = "paramd-export.json";

struct ExportPlan {
  // Returns nothing for a tensor or buffer that the export leaves out.
  std::optional<std::string> NameFor(const std::string& name) const;

  std::string prefix;
  std::set<std::string> omitted;
  std::map<std::string, std::string> adapter;
  std::map<std::string, std::string> texts;
  std::vector<std::string> notes;
};

absl::StatusOr<ExportPlan> PlanExport(const v1::JobSpec& spec, const v1::JobState& state,
                                      ExportForm form);

struct TokenizerHint {
  bool is_guess = false;
  std::string note;
};

absl::StatusOr<TokenizerHint> TokenizerHintOf(const v1::JobSpec& spec);

}  // namespace paramd::client
