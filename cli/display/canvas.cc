#include "cli/display/canvas.h"

#include <algorithm>
#include <string_view>

#include "cli/display/glyphs.h"

namespace paramd::cli {
namespace {

wchar_t AsciiStandIn(wchar_t character) {
  constexpr std::wstring_view kDrawn = L"╭╮╰╯─│━█▓▒░╌■●…·✓✗×←→";
  constexpr std::wstring_view kAscii = L"++++-|=#%=:.#*~-+xx<>";
  static_assert(kDrawn.size() == kAscii.size());
  if (character < 0x80) return character;
  if (character >= L'\u2800' && character <= L'\u28FF') return L'*';  // These are braille.
  const std::size_t index = kDrawn.find(character);
  return index == std::wstring_view::npos ? L'?' : kAscii[index];
}

}  // namespace

Box Box::CutTop(int rows) {
  const Box strip{x, y, width, std::clamp(rows, 0, height)};
  y += strip.height;
  height -= strip.height;
  return strip;
}

Box Box::CutBottom(int rows) {
  rows = std::clamp(rows, 0, height);
  height -= rows;
  return {x, y + height, width, rows};
}

Box Box::CutLeft(int columns) {
  const Box strip{x, y, std::clamp(columns, 0, width), height};
  x += strip.width;
  width -= strip.width;
  return strip;
}

Box Box::CutRight(int columns) {
  columns = std::clamp(columns, 0, width);
  width -= columns;
  return {x + width, y, columns, height};
}

int WidthOf(const Line& line) {
  int width = 0;
  for (const Span& span : line) width += WidthOf(span.text);
  return width;
}

Canvas::Canvas(const Surface& surface)
    : surface_(surface), cells_(static_cast<std::size_t>(surface.width) * surface.height) {}

void Canvas::Set(int x, int y, wchar_t character, Ink ink) { Put(x, y, {character}, ink); }

void Canvas::Put(int x, int y, std::wstring characters, Ink ink) {
  if (x < 0 || y < 0 || x >= surface_.width || y >= surface_.height) return;
  if (!surface_.has_unicode) characters = {characters.empty() ? L'?' : AsciiStandIn(characters[0])};
  cells_[y * surface_.width + x] = {std::move(characters), ink};
}

void Canvas::Write(const Box& box, const Line& line) {
  const int end = std::min(box.x + box.width, surface_.width);
  if (box.height <= 0 || end <= box.x) return;
  const bool fits = box.x + WidthOf(line) <= end;
  int x = box.x;
  for (const auto& [text, ink] : line) {
    for (const Glyph& glyph : GlyphsOf(text)) {
      if (!fits && x + glyph.width >= end) return Set(x, box.y, L'…', ink);
      Put(x++, box.y, glyph.characters, ink);
      if (glyph.width == 2) Put(x++, box.y, L"", ink);
    }
  }
}

Box Canvas::Frame(const Box& box, const Line& title) {
  if (box.width < 4 || box.height < 2) return {box.x, box.y};
  const int right = box.x + box.width - 1;
  const int bottom = box.y + box.height - 1;
  for (int x = box.x; x <= right; ++x) {
    Set(x, box.y, x == box.x ? L'╭' : x == right ? L'╮' : L'─', Ink::kFaint);
    Set(x, bottom, x == box.x ? L'╰' : x == right ? L'╯' : L'─', Ink::kFaint);
  }
  for (int y = box.y + 1; y < bottom; ++y) {
    Set(box.x, y, L'│', Ink::kFaint);
    Set(right, y, L'│', Ink::kFaint);
  }
  Line padded = title;
  padded.insert(padded.begin(), {" "});
  padded.push_back({" "});
  Write({box.x + 1, box.y, box.width - 2, 1}, padded);
  return {box.x + 2, box.y + 1, box.width - 4, box.height - 2};
}

}  // namespace paramd::cli
