#include "cli/display/chart.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <optional>

#include "absl/strings/str_cat.h"
#include "cli/display/glyphs.h"

namespace paramd::cli {
namespace {

constexpr double kLogarithmicFromRatio = 10;
constexpr int kMinWidthForLabels = 16;

// A grid of dots, of which each cell of the box holds 2 by 4. Row 0 is at the top.
class Dots {
 public:
  explicit Dots(const Box& box) : box_(box) {}

  int width() const { return 2 * box_.width; }
  int height() const { return 4 * box_.height; }

  void Set(int x, int y) {
    constexpr std::array<std::array<wchar_t, 2>, 4> kBits = {
        {{0x01, 0x08}, {0x02, 0x10}, {0x04, 0x20}, {0x40, 0x80}}};
    cells_[{x / 2, y / 4}] |= kBits.at(y % 4).at(x % 2);
  }

  void Connect(int from_x, int from_y, int to_x, int to_y) {
    const int length = std::max({std::abs(to_x - from_x), std::abs(to_y - from_y), 1});
    for (int i = 0; i <= length; ++i) {
      const double along = static_cast<double>(i) / length;
      Set(static_cast<int>(std::lround(std::lerp(from_x, to_x, along))),
          static_cast<int>(std::lround(std::lerp(from_y, to_y, along))));
    }
  }

  void Draw(Canvas& canvas, Ink ink) const {
    for (const auto& [place, bits] : cells_) {
      canvas.Set(box_.x + place.first, box_.y + place.second, L'\u2800' | bits, ink);
    }
  }

 private:
  Box box_;
  std::map<std::pair<int, int>, wchar_t> cells_;
};

// Maps a curve's finite values to heights from 0 to 1.
class Scale {
 public:
  explicit Scale(const Curve& curve) {
    for (const Curve::Point& point : curve.points) {
      if (!std::isfinite(point.value)) continue;
      low_ = std::min(low_, point.value);
      high_ = std::max(high_, point.value);
    }
    is_logarithmic_ = !empty() && low_ > 0 && high_ > kLogarithmicFromRatio * low_;
    if (!empty() && curve.starts_at_zero && !is_logarithmic_) low_ = std::min(low_, 0.0);
  }

  bool empty() const { return low_ > high_; }
  bool is_flat() const { return !(Warp(high_) > Warp(low_)); }
  bool is_logarithmic() const { return is_logarithmic_; }

  double HeightOf(double value) const {
    return is_flat() ? 0.5 : (Warp(value) - Warp(low_)) / (Warp(high_) - Warp(low_));
  }

  double ValueAt(double height) const {
    const double warped = std::lerp(Warp(low_), Warp(high_), height);
    return is_logarithmic_ ? std::exp(warped) : 2 * warped;
  }

 private:
  // Halving keeps the difference of any two finite values finite.
  double Warp(double value) const { return is_logarithmic_ ? std::log(value) : value / 2; }

  double low_ = std::numeric_limits<double>::infinity();
  double high_ = -std::numeric_limits<double>::infinity();
  bool is_logarithmic_ = false;
};

// Cuts the labels' columns from `plot`.
void DrawLabels(Canvas& canvas, Box& plot, const Curve& curve, const Scale& scale) {
  if (scale.empty() || plot.width < kMinWidthForLabels) return;
  const int last = plot.height - 1;
  std::map<int, std::string> labels;
  if (scale.is_flat()) {
    labels[plot.height / 2] = curve.format(scale.ValueAt(0));
  } else if (last > 0) {
    labels = {{0, curve.format(scale.ValueAt(1))}, {last, curve.format(scale.ValueAt(0))}};
    const int middle = last / 2;
    if (last >= 4) labels[middle] = curve.format(scale.ValueAt(1 - (middle + 0.5) / plot.height));
  }
  int width = 0;
  for (const auto& [row, text] : labels) width = std::max(width, WidthOf(text));
  const Box gutter = plot.CutLeft(width + 1);
  for (const auto& [row, text] : labels) {
    canvas.Write({gutter.x + width - WidthOf(text), gutter.y + row, WidthOf(text), 1},
                 {{text, Ink::kFaint}});
  }
}

void DrawPoints(Canvas& canvas, const Box& plot, const Curve& curve, const Scale& scale) {
  Dots spread(plot);
  Dots line(plot);
  const std::uint64_t first = curve.points.front().step;
  const double span = std::max(static_cast<double>(curve.points.back().step - first), 1.0);
  const auto column_of = [&](const Curve::Point& point) {
    const double along = std::min(static_cast<double>(point.step - first) / span, 1.0);
    return static_cast<int>(std::lround(along * (line.width() - 1)));
  };
  const auto row_of = [&](double height) {
    return static_cast<int>(std::lround((1 - height) * (line.height() - 1)));
  };

  std::map<int, std::vector<double>> heights_by_column;
  for (const Curve::Point& point : curve.points) {
    if (!std::isfinite(point.value)) continue;
    heights_by_column[column_of(point)].push_back(scale.HeightOf(point.value));
  }
  std::optional<std::pair<int, int>> previous;
  for (const auto& [x, heights] : heights_by_column) {
    double sum = 0;
    for (const double height : heights) {
      sum += height;
      spread.Set(x, row_of(height));
    }
    const int y = row_of(sum / static_cast<double>(heights.size()));
    const auto [from_x, from_y] = previous.value_or(std::pair(x, y));
    line.Connect(from_x, from_y, x, y);
    previous = {x, y};
  }
  spread.Draw(canvas, Ink::kFaint);
  line.Draw(canvas, curve.ink);
  for (const Curve::Point& point : curve.points) {
    if (std::isfinite(point.value)) continue;
    canvas.Set(plot.x + column_of(point) / 2, plot.y, L'×', Ink::kRed);
  }
}

struct Pattern {
  wchar_t character;
  const char* text;
};

Pattern PatternOf(const Surface& surface, std::size_t part) {
  constexpr std::array<Pattern, 5> kPatterns = {
      {{L'█', "█"}, {L'▓', "▓"}, {L'▒', "▒"}, {L'░', "░"}, {L'╌', "╌"}}};
  return surface.has_color ? Pattern{L'■', "■"} : kPatterns.at(part % kPatterns.size());
}

}  // namespace

void DrawCurve(Canvas& canvas, const Box& box, const Curve& curve) {
  const Scale scale(curve);
  Line title = {{curve.title, Ink::kBold}};
  if (!curve.points.empty()) {
    const double latest = curve.points.back().value;
    title.push_back({" " + curve.format(latest), std::isfinite(latest) ? curve.ink : Ink::kRed});
  }
  if (scale.is_logarithmic()) title.push_back({" log scale", Ink::kFaint});
  Box plot = canvas.Frame(box, title);
  if (plot.width <= 0 || plot.height <= 0) return;
  if (curve.points.empty()) return canvas.Write(plot, {{"No steps yet.", Ink::kFaint}});

  const std::string steps =
      absl::StrCat(" steps ", curve.points.front().step, " to ", curve.points.back().step, " ");
  if (WidthOf(steps) <= plot.width) {
    Box border{plot.x, plot.y + plot.height, plot.width + 1, 1};
    canvas.Write(border.CutRight(WidthOf(steps)), {{steps, Ink::kFaint}});
  }
  DrawLabels(canvas, plot, curve, scale);
  if (plot.width > 0) DrawPoints(canvas, plot, curve, scale);
}

void DrawBar(Canvas& canvas, const Box& box, const std::vector<BarPart>& parts) {
  if (box.height <= 0) return;
  std::vector<double> owed;
  owed.reserve(parts.size());
  for (const BarPart& part : parts) {
    owed.push_back(part.share > 0 ? std::min(part.share, 1.0) * box.width : 0);
  }
  // Each cell goes to the part that is owed most. A bar that holds anything does not look empty.
  const double filled = std::accumulate(owed.begin(), owed.end(), 0.0);
  std::vector<int> cells(parts.size());
  for (auto left = std::max<std::int64_t>(std::llround(filled), filled > 0); left > 0; --left) {
    const auto most = std::ranges::max_element(owed);
    --*most;
    ++cells[most - owed.begin()];
  }
  int x = 0;
  for (std::size_t part = 0; part < parts.size(); ++part) {
    for (const int end = std::min(x + cells[part], box.width); x < end; ++x) {
      canvas.Set(box.x + x, box.y, PatternOf(canvas.surface(), part).character, parts[part].ink);
    }
  }
  for (; x < box.width; ++x) canvas.Set(box.x + x, box.y, L'·', Ink::kFaint);
}

Span Swatch(const Surface& surface, std::size_t part, Ink ink) {
  return {PatternOf(surface, part).text, ink};
}

}  // namespace paramd::cli
