#include "cli/table.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "absl/strings/ascii.h"
#include "cli/display/glyphs.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::cli {
Table::Table(std::vector<Column> columns) : columns_(std::move(columns)) {}

void Table::Add(std::vector<std::string> cells) {
  PARAMD_CHECK(cells.size() == columns_.size());
  rows_.push_back(std::move(cells));
}

std::string Table::ToString() const {
  // A column keeps the width 0 if no row has a value in it.
  std::vector<int> widths(columns_.size());
  for (const std::vector<std::string>& row : rows_) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      if (row[i].empty()) continue;
      widths[i] = std::max({widths[i], WidthOf(row[i]), WidthOf(columns_[i].heading)});
    }
  }
  std::string text;
  const auto add_line = [&](const auto& cell_at) {
    std::string line;
    for (std::size_t i = 0; i < columns_.size(); ++i) {
      if (widths[i] == 0) continue;
      const std::string cell = cell_at(i).empty() ? "-" : Printable(cell_at(i));
      const std::string padding(widths[i] - WidthOf(cell), ' ');
      const bool right = columns_[i].align == Align::kRight;
      absl::StrAppend(&line, right ? padding : cell, right ? cell : padding, "  ");
    }
    absl::StrAppend(&text, absl::StripTrailingAsciiWhitespace(line), "\n");
  };
  if (!rows_.empty()) add_line([&](std::size_t i) { return columns_[i].heading; });
  for (const std::vector<std::string>& row : rows_) add_line([&](std::size_t i) { return row[i]; });
  return text;
}

}  // namespace paramd::cli
