// Curves and bars on a canvas.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cli/display/canvas.h"

namespace paramd::cli {

struct Curve {
  struct Point {
    std::uint64_t step = 0;
    double value = 0;
  };

  std::string title;
  Ink ink = Ink::kPlain;
  std::string (*format)(double) = nullptr;
  bool starts_at_zero = false;
  std::vector<Point> points;  // The steps must rise.
};

// Draws the curve in braille, in a frame that shows its latest value. Where several steps share a
// column, the line is their mean and faint dots show their spread. A value that is not finite is a
// cross at the top. The scale is logarithmic if positive values span orders of magnitude.
void DrawCurve(Canvas& canvas, const Box& box, const Curve& curve);

struct BarPart {
  double share = 0;  // The shares of a bar add up to at most 1.
  Ink ink = Ink::kPlain;
};

// Fills the box's first row with the parts, from the left. Without color, they differ in pattern.
void DrawBar(Canvas& canvas, const Box& box, const std::vector<BarPart>& parts);

// Returns the sample of a bar's part that a legend shows.
Span Swatch(const Surface& surface, std::size_t part, Ink ink);

}  // namespace paramd::cli
