#include "client/export_plan.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "core/job_files.h"
#include "core/status.h"
#include "core/text.h"
#include "nlohmann/json.hpp"

namespace paramd::client {
namespace {

struct Hints {
  ExportPlan plan;
  std::string obstacle;
  TokenizerHint tokenizer;
};

// A job from a C++ trainer or an earlier release has no hints, but shows what it is.
Hints InferHints(const v1::JobSpec& spec) {
  Hints hints;
  if (std::ranges::any_of(spec.tensors(), [](const v1::TensorSpec& tensor) {
        // PEFT puts the adapter's name after this, which a script's own LoRA does not.
        return absl::StrContains(tensor.name(), ".lora_A.") &&
               !tensor.name().ends_with(".lora_A.weight");
      })) {
    hints.obstacle = "the job was created without the adapter's configuration";
  }
  if (spec.export_files().contains("config.json") &&
      ModelTensorCount(spec) == spec.tensors_size()) {
    hints.tokenizer.note = "the job was created without one";
  }
  return hints;
}

absl::StatusOr<Hints> ReadHints(const v1::JobSpec& spec) {
  const auto found = spec.export_files().find(kExportHintsName);
  if (found == spec.export_files().end()) return InferHints(spec);
  Hints hints;
  try {
    const auto json = nlohmann::json::parse(found->second);
    hints.plan.prefix = json.value("prefix", "");
    hints.plan.omitted = json.value("omitted", hints.plan.omitted);
    hints.plan.adapter = json.value("adapter", hints.plan.adapter);
    hints.plan.texts = json.value("texts", hints.plan.texts);
    hints.obstacle = json.value("obstacle", "");
    const auto tokenizer = json.value("tokenizer", nlohmann::json::object());
    hints.tokenizer = {tokenizer.value("is_guess", false), tokenizer.value("note", "")};
  } catch (const nlohmann::json::exception& error) {
    return InvalidArgument("the job's ", kExportHintsName, " is not valid: ", Quoted(error.what()));
  }
  for (const auto& text : hints.plan.texts) RETURN_IF_ERROR(ValidateFilePath(text.first));
  return hints;
}

// The job may have grown since the hints were made, so the next two look at what it has now.

bool IsExported(const v1::TensorSpec& tensor) {
  return tensor.unexported_names_size() <= tensor.aliases_size();
}

std::optional<std::string> FindTrainedOutsideAdapter(const v1::JobSpec& spec,
                                                     const ExportPlan& plan) {
  const auto is_saved = [&](const std::string& name) { return plan.adapter.contains(name); };
  for (const v1::TensorSpec& tensor : spec.tensors()) {
    if (tensor.trainable() && IsExported(tensor) && !is_saved(tensor.name()) &&
        std::ranges::none_of(tensor.aliases(), is_saved)) {
      return tensor.name();
    }
  }
  return std::nullopt;
}

std::optional<std::string> FindOutsidePrefix(const v1::JobSpec& spec, const v1::JobState& state,
                                             const std::string& prefix) {
  const auto is_inside = [&](const std::string& name) { return name.starts_with(prefix); };
  for (const v1::TensorSpec& tensor : spec.tensors()) {
    if (IsExported(tensor) && !is_inside(tensor.name()) &&
        std::ranges::none_of(tensor.aliases(), is_inside)) {
      return tensor.name();
    }
  }
  for (const v1::ModelBuffer& buffer : state.buffers()) {
    if (!is_inside(buffer.name())) return buffer.name();
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> ExportPlan::NameFor(const std::string& name) const {
  if (!adapter.empty()) {
    const auto found = adapter.find(name);
    return found == adapter.end() ? std::nullopt : std::optional(found->second);
  }
  if (omitted.contains(name) || !name.starts_with(prefix)) return std::nullopt;
  return name.substr(prefix.size());
}

absl::StatusOr<ExportPlan> PlanExport(const v1::JobSpec& spec, const v1::JobState& state,
                                      ExportForm form) {
  ExportPlan raw{.texts = {spec.export_files().begin(), spec.export_files().end()}};
  raw.texts.erase(kExportHintsName);
  if (form == ExportForm::kRaw) return raw;
  ASSIGN_OR_RETURN(Hints hints, ReadHints(spec));
  if (!hints.plan.adapter.empty()) {
    const std::optional<std::string> outside = FindTrainedOutsideAdapter(spec, hints.plan);
    if (!outside) return std::move(hints.plan);
    hints.obstacle = Quoted(*outside) + " is trained too";
  }
  if (!hints.obstacle.empty()) {
    const std::string problem =
        absl::StrCat("PEFT adapter cannot be exported by itself, since ", Printable(hints.obstacle),
                     ". For a model that loads, call job.export(folder, merge=True) or "
                     "model.save_pretrained(folder) in a script that has attached the model");
    if (form == ExportForm::kLoadable) {
      return FailedPrecondition("the job's ", problem, "; or pass --raw for its plain state dict");
    }
    raw.notes.push_back("The export is a plain state dict. The job's " + problem + ".");
  } else if (!hints.plan.prefix.empty()) {
    const std::optional<std::string> outside = FindOutsidePrefix(spec, state, hints.plan.prefix);
    if (!outside) return std::move(hints.plan);
    raw.notes.push_back(absl::StrCat("The export is a plain state dict without a config, since ",
                                     Quoted(*outside), " lies outside the Transformers model."));
  }
  return raw;
}

absl::StatusOr<TokenizerHint> TokenizerHintOf(const v1::JobSpec& spec) {
  ASSIGN_OR_RETURN(const Hints hints, ReadHints(spec));
  return hints.tokenizer;
}

}  // namespace paramd::client
