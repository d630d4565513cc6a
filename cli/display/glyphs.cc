#include "cli/display/glyphs.h"

#include <clocale>
#include <cwchar>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_split.h"
#include "core/text.h"

namespace paramd::cli {
namespace {

constexpr wchar_t kReplacement = L'\uFFFD';
constexpr std::size_t kMaxCharactersInGlyph = 4;

// These are the invisible characters that join, separate or set the direction of text.
bool IsFormatting(wchar_t character) {
  return (character >= 0x200B && character <= 0x200F) ||
         (character >= 0x2028 && character <= 0x202E) ||
         (character >= 0x2060 && character <= 0x206F) || character == 0x061C;
}

}  // namespace

std::vector<Glyph> GlyphsOf(const std::string& text) {
  static const auto kUtf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  const absl::Cleanup restore = [previous = uselocale(kUtf8)] { uselocale(previous); };
  const std::string printable = Printable(text);
  std::vector<Glyph> glyphs;
  for (std::size_t at = 0; at < printable.size();) {
    wchar_t character = kReplacement;
    std::mbstate_t state = {};
    const std::size_t left = printable.size() - at;
    const std::size_t length = std::mbrtowc(&character, &printable[at], left, &state);
    at += length <= left ? length : 1;
    const int width = IsFormatting(character) ? -1 : wcwidth(character);
    if (width > 0) {
      glyphs.push_back({{character}, width});
    } else if (width < 0 || glyphs.empty()) {
      glyphs.push_back({{kReplacement}});
    } else if (glyphs.back().characters.size() < kMaxCharactersInGlyph) {
      glyphs.back().characters += character;
    }
  }
  return glyphs;
}

int WidthOf(const std::string& text) {
  int width = 0;
  for (const Glyph& glyph : GlyphsOf(text)) width += glyph.width;
  return width;
}

std::vector<std::string> Wrap(const std::string& text, int width) {
  const std::vector<std::string> words = absl::StrSplit(text, ' ');
  std::vector<std::string> lines;
  for (const std::string& word : words) {
    if (lines.empty() || WidthOf(lines.back()) + 1 + WidthOf(word) > width) {
      lines.push_back(word);
    } else {
      lines.back() += " " + word;
    }
  }
  return lines;
}

}  // namespace paramd::cli
