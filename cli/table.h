#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace paramd::cli {

// Aligned columns under a heading. Cells pass through Printable.
class Table {
 public:
  enum class Align : std::uint8_t { kLeft, kRight };

  struct Column {
    std::string heading;
    Align align = Align::kLeft;
  };

  explicit Table(std::vector<Column> columns);

  // Adds a row with one cell for each column. An empty cell shows as "-".
  void Add(std::vector<std::string> cells);

  // Leaves out the columns whose cells are all empty. Without rows, the result is empty.
  std::string ToString() const;

 private:
  std::vector<Column> columns_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace paramd::cli
