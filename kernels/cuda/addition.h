// Turns many small gradients into few large additions, since a launch has room for only some forty.
#pragma once

#include <cstddef>
#include <map>
#include <vector>

#include "kernels/optimizer.h"

namespace paramd::kernels::cuda {

// Adds several gradients to one sum, in order.
struct Addition {
  static constexpr int kMostTerms = 8;

  float* sum;
  std::size_t count;
  // NOLINTBEGIN(modernize-avoid-c-arrays): std::array cannot be indexed on a GPU.
  const void* gradients[kMostTerms];
  FloatType types[kMostTerms];
  // NOLINTEND(modernize-avoid-c-arrays)
  int terms;
  bool first;

  // Whether all of the arrays of `next` begin where this addition's end.
  bool IsContinuedBy(const Addition& next) const {
    if (next.sum != sum + count || next.terms != terms || next.first != first) return false;
    for (int k = 0; k < terms; ++k) {
      const void* const end = static_cast<const char*>(gradients[k]) + (count * SizeOf(types[k]));
      if (next.types[k] != types[k] || next.gradients[k] != end) return false;
    }
    return true;
  }
};

// Returns rounds that must run in order. The additions of one round do not overlap.
inline std::vector<std::vector<Addition>> PlanAdditions(
    const std::vector<AccumulateSegment>& segments) {
  std::map<float*, std::vector<Addition>> by_sum;
  for (const AccumulateSegment& segment : segments) {
    if (segment.count == 0) continue;
    std::vector<Addition>& additions = by_sum[segment.sum];
    if (additions.empty() || segment.first || additions.back().terms == Addition::kMostTerms) {
      additions.push_back({segment.sum, segment.count, {}, {}, 0, segment.first});
    }
    Addition& addition = additions.back();
    addition.gradients[addition.terms] = segment.gradient;
    addition.types[addition.terms++] = segment.type;
  }
  std::vector<std::vector<Addition>> rounds;
  for (const auto& [sum, additions] : by_sum) {
    if (rounds.size() < additions.size()) rounds.resize(additions.size());
    for (std::size_t i = 0; i < additions.size(); ++i) {
      if (!rounds[i].empty() && rounds[i].back().IsContinuedBy(additions[i])) {
        rounds[i].back().count += additions[i].count;
      } else {
        rounds[i].push_back(additions[i]);
      }
    }
  }
  return rounds;
}

}  // namespace paramd::kernels::cuda
