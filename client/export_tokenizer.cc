#include "client/export_tokenizer.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/strings/match.h"
#include "core/file.h"
#include "core/status.h"
#include "core/text.h"
#include "nlohmann/json.hpp"

namespace paramd::client {
namespace {

constexpr const char* kTokenizerConfig = "tokenizer_config.json";
constexpr const char* kTemplateFolder = "additional_chat_templates";

bool IsOneOf(const std::string& name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

bool IsVocabulary(const std::string& name) {
  return IsOneOf(name, {"tokenizer.json", "tekken.json", "vocab.json", "vocab.txt",
                        "tokenizer.model", "tiktoken.model", "spiece.model", "spm.model",
                        "spm_char.model", "sentencepiece.model", "sentencepiece.bpe.model",
                        "vocab-src.json", "vocab-tgt.json", "prophetnet.tokenizer"}) ||
         name.ends_with(".spm") || name.ends_with(".tiktoken");
}

bool IsOfTokenizer(const std::string& name) {
  return IsVocabulary(name) ||
         IsOneOf(name, {kTokenizerConfig, "special_tokens_map.json", "added_tokens.json",
                        "merges.txt", "bpe.codes", "dict.txt", "normalizer.json",
                        "entity_vocab.json", "target_vocab.json", "chat_template.jinja"}) ||
         (name.starts_with("tokenization_") && name.ends_with(".py"));
}

bool IsOfProcessor(const std::string& name) {
  return name.ends_with("processor_config.json") || name == "chat_template.json" ||
         (absl::StrContains(name, "processing_") && name.ends_with(".py"));
}

// Returns the paths of the folder's tokenizer files, and of the others that `also` accepts.
absl::StatusOr<std::vector<std::string>> ListTokenizerFiles(
    const std::filesystem::path& folder, bool (*also)(const std::string&) = nullptr) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListDirectory(folder));
  std::vector<std::string> paths;
  for (const std::string& name : names) {
    if (IsOfTokenizer(name) || (also != nullptr && also(name))) paths.push_back(name);
    if (name != kTemplateFolder) continue;
    ASSIGN_OR_RETURN(const std::vector<std::string> templates, ListDirectory(folder / name));
    for (const std::string& each : templates) {
      if (each.ends_with(".jinja")) paths.push_back(absl::StrCat(name, "/", each));
    }
  }
  std::erase_if(paths, [](const std::string& path) { return !ValidateFilePath(path).ok(); });
  return paths;
}

// Transformers makes an empty tokenizer of a configuration whose vocabulary is missing.
bool IsWholeTokenizer(const JobFiles& files) {
  if (std::ranges::any_of(files, [](const auto& file) { return IsVocabulary(file.first); })) {
    return true;
  }
  const auto config = files.find(kTokenizerConfig);
  if (config == files.end()) return files.contains("preprocessor_config.json");
  // These work on bytes or characters, and have no vocabulary.
  return std::ranges::any_of(
      std::array{"ByT5Tokenizer", "CanineTokenizer", "PerceiverTokenizer"},
      [&](const char* kind) { return absl::StrContains(config->second, kind); });
}

// It searches the text, because Python writes JSON that strict parsers refuse.
std::uint64_t LargestVocabularySize(const std::string& config) {
  constexpr std::string_view kKey = R"(vocab_size":)";
  std::uint64_t largest = 0;
  for (std::size_t at = config.find(kKey); at != std::string::npos;
       at = config.find(kKey, at + 1)) {
    largest =
        std::max<std::uint64_t>(largest, std::strtoull(&config[at + kKey.size()], nullptr, 10));
  }
  return largest;
}

// Counts the entries of model.vocab in a tokenizer.json, without keeping them. Returns nothing
// if the text is not JSON.
std::optional<std::uint64_t> CountVocabulary(const std::string& text) {
  using Event = nlohmann::json::parse_event_t;
  std::uint64_t count = 0;
  bool is_inside = false;
  const auto visit = [&](int depth, Event event, nlohmann::json& parsed) {
    if (event == Event::key && depth <= 2) is_inside = depth == 2 && parsed == "vocab";
    // An entry is a key, or a pair of a piece and its score.
    if (is_inside && depth == 3 && (event == Event::key || event == Event::array_start)) ++count;
    return depth < 3;
  };
  if (nlohmann::json::parse(text, visit, /*allow_exceptions=*/false).is_discarded())
    return std::nullopt;
  return count;
}

// Returns an empty text if the tokenizer fits, or if its files cannot tell.
std::string WhyUnfit(const JobFiles& files, const std::string& config) {
  const auto file = files.find("tokenizer.json");
  if (file == files.end()) return "";
  const std::optional<std::uint64_t> tokens = CountVocabulary(file->second);
  if (!tokens) return "its tokenizer.json is not valid JSON";
  const std::uint64_t size = LargestVocabularySize(config);
  if (size == 0 || *tokens <= size) return "";
  return absl::StrCat("it has ", *tokens, " tokens, but the model has only ", size);
}

}  // namespace

absl::StatusOr<JobFiles> ReadTokenizerFolder(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const std::vector<std::string> paths, ListTokenizerFiles(folder, IsOfProcessor));
  JobFiles files;
  std::uint64_t room = kMaxJobFileBytes;
  for (const std::string& path : paths) {
    ASSIGN_OR_RETURN(std::string content, ReadFile(folder / path, room));
    if (content.starts_with("version https://git-lfs")) {
      return InvalidArgument(Printable(folder / path),
                             " is a Git LFS pointer, not the file itself");
    }
    room -= content.size();
    files[path] = std::move(content);
  }
  if (IsWholeTokenizer(files)) return files;
  return NotFound(Quoted(folder), " is not a folder with a tokenizer.json or another vocabulary");
}

absl::StatusOr<std::vector<std::string>> StageTokenizer(Tokenizer tokenizer,
                                                        const std::string& config, bool is_needed,
                                                        ExportFolder& folder) {
  using Notes = std::vector<std::string>;
  constexpr const char* kRemedy =
      "pass tokenizer= to paramd.attach or job.export, or --tokenizer to paramctl export.";
  ASSIGN_OR_RETURN(const std::vector<std::string> present, ListTokenizerFiles(folder.directory()));
  if (const std::string reason = WhyUnfit(tokenizer.files, config); !reason.empty()) {
    if (is_needed) return InvalidArgument("the tokenizer does not fit: ", reason);
    tokenizer = {.note = "the job's does not fit: " + reason};
  }
  const std::string note = Printable(tokenizer.note);
  if (tokenizer.files.empty()) {
    if (note.empty()) return Notes();
    return Notes{absl::StrCat(
        "The export has no tokenizer, since ", note, ". ",
        present.empty() ? "To add one, " : "The one in the folder stays. To replace it, ",
        kRemedy)};
  }
  const auto is_same = [&](const std::string& path) {
    const auto own = tokenizer.files.find(path);
    return own != tokenizer.files.end() &&
           ReadFile(folder.directory() / path, kMaxJobFileBytes).value_or("") == own->second;
  };
  // The script may have saved its real tokenizer there.
  if (tokenizer.is_guess && !std::ranges::all_of(present, is_same)) {
    return Notes{absl::StrCat("The tokenizer in the folder stays, and is not the one of ", note,
                              ". To replace it, ", kRemedy)};
  }
  for (const auto& [path, content] : tokenizer.files) {
    RETURN_IF_ERROR(ValidateFilePath(path));
    if (!folder.IsStaged(path)) RETURN_IF_ERROR(folder.StageText(path, content));
  }
  // A loader would mix what is left of an earlier tokenizer into the new one.
  if (tokenizer.files.contains(kTokenizerConfig) || tokenizer.files.contains("tokenizer.json")) {
    for (const std::string& path : present) folder.Supersede(path);
  }
  if (!tokenizer.is_guess) return Notes();
  return Notes{absl::StrCat("The export has the tokenizer of ", note,
                            ". If the script changed or replaced that, ", kRemedy)};
}

}  // namespace paramd::client
