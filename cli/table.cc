#include "cli/table.h"

#include <algorithm>
#include <clocale>
#include <cstddef>
#include <cwchar>
#include <utility>

#include "absl/strings/ascii.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::cli {
namespace {

// How many terminal columns UTF-8 text takes, whatever the user's locale.
std::size_t WidthOf(const std::string& text) {
  static const auto kUtf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  const auto previous = uselocale(kUtf8);
  std::wstring wide(text.size(), L'\0');
  std::mbstate_t state = {};
  const char* source = text.c_str();
  const std::size_t count = std::mbsrtowcs(wide.data(), &source, wide.size(), &state);
  const int width = count <= wide.size() ? wcswidth(wide.data(), count) : -1;
  uselocale(previous);
  return width < 0 ? text.size() : static_cast<std::size_t>(width);
}

}  // namespace

Table::Table(std::vector<Column> columns) : columns_(std::move(columns)), rows_(1) {
  for (const Column& column : columns_) rows_[0].push_back(column.heading);
}

void Table::Add(std::vector<std::string> cells) {
  PARAMD_CHECK(cells.size() == columns_.size());
  for (std::string& cell : cells) cell = cell.empty() ? "-" : Printable(cell);
  rows_.push_back(std::move(cells));
}

std::string Table::ToString() const {
  std::vector<std::size_t> widths(columns_.size());
  for (const std::vector<std::string>& row : rows_) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], WidthOf(row[i]));
  }
  std::string text;
  for (const std::vector<std::string>& row : rows_) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - WidthOf(row[i]), ' ');
      const bool right = columns_[i].align == Align::kRight;
      absl::StrAppend(&line, right ? padding : row[i], right ? row[i] : padding, "  ");
    }
    absl::StrAppend(&text, absl::StripTrailingAsciiWhitespace(line), "\n");
  }
  return text;
}

}  // namespace paramd::cli
