// A screen's content in memory. It knows nothing of any terminal library.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace paramd::cli {

enum class Ink : std::uint8_t {
  kPlain,
  kBold,
  kFaint,
  kInverse,
  kRed,
  kGreen,
  kYellow,
  kBlue,
  kMagenta,
  kCyan,
};

// What a terminal can show.
struct Surface {
  int width = 0;
  int height = 0;
  bool has_unicode = true;
  bool has_color = true;
};

struct Box {
  int x = 0;
  int y = 0;
  int width = 0;
  int height = 0;

  // These remove a strip from this box and return it. The strip is no larger than the box.
  Box CutTop(int rows);
  Box CutBottom(int rows);
  Box CutLeft(int columns);
  Box CutRight(int columns);
};

struct Span {
  std::string text;
  Ink ink = Ink::kPlain;
};
using Line = std::vector<Span>;

int WidthOf(const Line& line);

// Nothing is ever drawn outside the surface. Without Unicode, every cell gets an ASCII stand-in.
class Canvas {
 public:
  struct Cell {
    std::wstring characters = L" ";  // It is empty in the second column of a wide glyph.
    Ink ink = Ink::kPlain;
  };

  explicit Canvas(const Surface& surface);

  const Surface& surface() const { return surface_; }
  const Cell& at(int x, int y) const { return cells_.at(y * surface_.width + x); }

  // Sets one cell to a character that is one column wide.
  void Set(int x, int y, wchar_t character, Ink ink);

  // Writes any text in the box's first row. If it does not fit, it ends with an ellipsis.
  void Write(const Box& box, const Line& line);

  // Draws a border with a title, and returns the box inside it.
  Box Frame(const Box& box, const Line& title);

 private:
  void Put(int x, int y, std::wstring characters, Ink ink);

  Surface surface_;
  std::vector<Cell> cells_;
};

}  // namespace paramd::cli
