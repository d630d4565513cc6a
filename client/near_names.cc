#include "client/near_names.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/text.h"

namespace paramd::client {
namespace {

constexpr std::size_t kMaxSuggestions = 3;
constexpr std::size_t kMaxSlips = 3;
constexpr std::size_t kShortestPart = 3;

// Counts the insertions, deletions, replacements and swaps of neighbours that turn `a` into `b`.
std::size_t CountSlips(const std::string& a, const std::string& b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  std::vector<std::size_t> above;
  for (std::size_t i = 1; i <= a.size(); ++i) {
    const std::vector<std::size_t> two_above = std::exchange(above, row);
    row[0] = i;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({above[j] + 1, row[j - 1] + 1, above[j - 1] + (a[i - 1] != b[j - 1])});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        row[j] = std::min(row[j], two_above[j - 2] + 1);
      }
    }
  }
  return row.back();
}

}  // namespace

std::string SuggestNames(const std::string& typed, const std::vector<std::string>& known) {
  const std::string word = absl::AsciiStrToLower(typed);
  const std::size_t allowed = std::clamp<std::size_t>(word.size() / 3, 1, kMaxSlips);
  std::map<std::size_t, std::set<std::string>> by_distance;
  for (const std::string& name : known) {
    if (name == typed) continue;
    const std::string other = absl::AsciiStrToLower(name);
    if (const std::size_t slips = CountSlips(word, other); slips <= allowed) {
      by_distance[slips].insert(Quoted(name));
    } else if (word.size() >= kShortestPart && absl::StrContains(other, word)) {
      by_distance[allowed].insert(Quoted(name));
    }
  }
  if (by_distance.empty()) return "";
  const std::set<std::string>& nearest = by_distance.begin()->second;
  std::vector<std::string> shown(nearest.begin(), nearest.end());
  shown.resize(std::min(shown.size(), kMaxSuggestions));
  return absl::StrCat("; did you mean ", absl::StrJoin(shown, " or "), "?");
}

}  // namespace paramd::client
