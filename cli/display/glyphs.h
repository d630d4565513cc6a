// UTF-8 text as a terminal shows it, whatever the user's locale.
#pragma once

#include <string>
#include <vector>

namespace paramd::cli {

// A character with the marks that combine with it.
struct Glyph {
  std::wstring characters;
  int width = 1;  // It takes one column or two.
};

// The text passes through Printable. Characters that have no shape, or that would reorder the line,
// become U+FFFD.
std::vector<Glyph> GlyphsOf(const std::string& text);

int WidthOf(const std::string& text);

// Breaks the text at spaces into lines of at most `width` columns. A longer word stays whole.
std::vector<std::string> Wrap(const std::string& text, int width);

}  // namespace paramd::cli
