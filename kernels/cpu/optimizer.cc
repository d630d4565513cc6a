#include "kernels/cpu/optimizer.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/cpu/blocks.h"
#include "kernels/cpu/journal.h"

// Highway compiles the rest of this file once per SIMD target.
#define HWY_TARGET_INCLUDE "kernels/cpu/optimizer.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/cpu/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace paramd::kernels::cpu::HWY_NAMESPACE {
namespace {

// Also prefetches, since the hardware's prefetcher stops at each page boundary. An update looks a
// whole tile ahead, so that it saves each tile from the cache.
template <std::size_t kDistance = kTileElements, class D>
HWY_INLINE hn::Vec<D> LoadAhead(D d, const float* values) {
  hwy::Prefetch(values + kDistance);
  return hn::LoadU(d, values);
}

// Segments are taken by value: stores cannot alias a copy, so its fields stay in registers.

void ConvertRange(const ConvertSegment segment, std::size_t begin, std::size_t end) {
  if (segment.from_type == segment.to_type) {
    const std::size_t size = SizeOf(segment.to_type);
    std::memmove(static_cast<std::byte*>(segment.to) + begin * size,
                 static_cast<const std::byte*>(segment.from) + begin * size, (end - begin) * size);
    return;
  }
  WithType(segment.from_type, [&](auto from) HWY_ATTR {
    WithType(segment.to_type, [&](auto to) HWY_ATTR {
      ForEachVector(begin, end, [segment](auto d, std::size_t i) HWY_ATTR {
        const auto value = LoadFloats<decltype(from)::value>(d, segment.from, i);
        StoreFloats<decltype(to)::value>(value, d, segment.to, i);
      });
    });
  });
}

void AccumulateRange(const AccumulateSegment segment, std::size_t begin, std::size_t end) {
  WithType(segment.type, [&](auto type) HWY_ATTR {
    const auto gradient = [segment](auto d, std::size_t i) HWY_ATTR {
      return LoadFloats<decltype(type)::value>(d, segment.gradient, i);
    };
    if (segment.first) return StreamFloats<FloatType::kF32>(segment.sum, begin, end, gradient);
    ForEachVector(begin, end, [&, sum = segment.sum](auto d, std::size_t i) HWY_ATTR {
      hn::StoreU(hn::Add(hn::LoadU(d, sum + i), gradient(d, i)), d, sum + i);
    });
  });
}

template <class D>
HWY_INLINE void StoreMoment(hn::Vec<D> moment, D d, const UpdateRule& rule, float* to) {
  const auto negligible = hn::Lt(hn::Abs(moment), hn::Set(d, rule.least_moment));
  hn::StoreU(hn::IfThenZeroElse(negligible, moment), d, to);
}

// Advances the moments. kernels/reference/optimizer.cc has the formulas.
template <class D>
HWY_INLINE hn::Vec<D> Direction(D d, const UpdateSegment& segment, hn::Vec<D> g, std::size_t i) {
  const UpdateRule& rule = segment.rule;
  if (rule.kind == UpdateRule::Kind::kSgd) return g;

  const auto first = LoadAhead(d, segment.first_moment + i);
  if (rule.kind == UpdateRule::Kind::kAdagrad) {
    const auto sum = hn::Add(first, hn::Mul(g, g));
    hn::StoreU(sum, d, segment.first_moment + i);
    return hn::Div(g, hn::Add(hn::Sqrt(sum), hn::Set(d, rule.eps)));
  }

  const auto beta1 = hn::Set(d, rule.beta1);
  const auto kept_m = hn::Mul(beta1, first);
  if (rule.kind == UpdateRule::Kind::kLion) {
    const auto blend = hn::Add(kept_m, hn::Mul(hn::Set(d, rule.one_minus_beta1), g));
    const auto kept = hn::Mul(hn::Set(d, rule.beta2), first);
    hn::StoreU(hn::Add(kept, hn::Mul(hn::Set(d, rule.one_minus_beta2), g)), d,
               segment.first_moment + i);
    const auto sign = hn::CopySignToAbs(hn::Set(d, 1.0F), blend);
    return hn::IfThenElse(hn::Gt(hn::Abs(blend), hn::Zero(d)), sign, blend);
  }
  if (rule.kind != UpdateRule::Kind::kAdam) {
    const auto b = hn::Add(kept_m, g);
    StoreMoment(b, d, rule, segment.first_moment + i);
    return rule.kind == UpdateRule::Kind::kSgdNesterov ? hn::Add(g, hn::Mul(beta1, b)) : b;
  }

  const auto kept_v = hn::Mul(hn::Set(d, rule.beta2), LoadAhead(d, segment.second_moment + i));
  const auto m = hn::Add(kept_m, hn::Mul(hn::Set(d, rule.one_minus_beta1), g));
  const auto v = hn::Add(kept_v, hn::Mul(hn::Mul(hn::Set(d, rule.one_minus_beta2), g), g));
  StoreMoment(m, d, rule, segment.first_moment + i);
  StoreMoment(v, d, rule, segment.second_moment + i);
  const auto root = hn::Mul(hn::Sqrt(v), hn::Set(d, rule.inverse_sqrt_bias2));
  return hn::Div(m, hn::Add(root, hn::Set(d, rule.eps)));
}

// Returns the new weights.
template <class D>
HWY_INLINE hn::Vec<D> UpdateMaster(D d, const UpdateSegment& segment, std::size_t i) {
  const UpdateRule& rule = segment.rule;
  auto w = LoadAhead(d, segment.master + i);
  auto g = hn::Mul(LoadAhead(d, segment.gradient + i), hn::Set(d, rule.gradient_scale));
  if (rule.l2_decay != 0) g = hn::Add(g, hn::Mul(hn::Set(d, rule.l2_decay), w));
  w = hn::Sub(hn::Mul(w, hn::Set(d, rule.weight_keep)),
              hn::Mul(hn::Set(d, rule.step_size), Direction(d, segment, g, i)));
  hn::StoreU(w, d, segment.master + i);
  return w;
}

void UpdateRange(const UpdateSegment segment, std::size_t begin, std::size_t end, bool streamed) {
  WithType(segment.weight_type, [&](auto type) HWY_ATTR {
    const auto update = [segment](auto d, std::size_t i)
                            HWY_ATTR { return UpdateMaster(d, segment, i); };
    if constexpr (decltype(type)::value == FloatType::kF32) {
      ForEachVector(begin, end, update);
    } else {
      FillFloats<decltype(type)::value>(segment.weight, begin, end, streamed, update);
    }
  });
}

void UpdateTiles(const UpdateSegment& segment, std::size_t first, std::size_t last, Journal journal,
                 std::size_t lane) {
  const bool streamed = (last - first) * kTileElements > kLeastStreamed;
  for (std::size_t tile = first; tile < last; ++tile) {
    TileMark& mark = segment.marks[tile];
    if (mark == kTileUpdated) continue;
    const std::size_t begin = tile * kTileElements;
    ForEachSavedArray(segment, tile, journal.lanes + lane * kLaneFloats,
                      [](const float* values, float* saved, std::size_t count) {
                        std::copy_n(values, count, saved);
                      });
    SetMark(mark, static_cast<TileMark>(lane + 1));
    UpdateRange(segment, begin, std::min(begin + kTileElements, segment.count), streamed);
    SetMark(mark, kTileUpdated);
  }
  if (streamed) hwy::FlushStream();
}

template <class D>
HWY_INLINE hn::Vec<D> AddSquares(D d, const float* values, hn::Vec<D> sum) {
  const auto wide = hn::PromoteTo(d, LoadAhead<512>(hn::Rebind<float, D>(), values));
  return hn::MulAdd(wide, wide, sum);
}

double SumSquaresRange(const float* values, std::size_t count) {
  const hn::ScalableTag<double> d;
  const std::size_t lanes = hn::Lanes(d);
  auto sum0 = hn::Zero(d);
  auto sum1 = hn::Zero(d);
  auto sum2 = hn::Zero(d);
  auto sum3 = hn::Zero(d);
  std::size_t i = 0;
  for (; i + 4 * lanes <= count; i += 4 * lanes) {
    sum0 = AddSquares(d, values + i, sum0);
    sum1 = AddSquares(d, values + i + lanes, sum1);
    sum2 = AddSquares(d, values + i + 2 * lanes, sum2);
    sum3 = AddSquares(d, values + i + 3 * lanes, sum3);
  }
  double sum = hn::GetLane(hn::SumOfLanes(d, hn::Add(hn::Add(sum0, sum1), hn::Add(sum2, sum3))));
  for (; i < count; ++i) sum += static_cast<double>(values[i]) * values[i];
  return sum;
}

template <class D>
HWY_INLINE hn::Vec<D> LoadClamped(D d, const float* values, Clamp clamp) {
  const auto low = hn::Set(d, clamp.low);
  const auto high = hn::Set(d, clamp.high);
  const auto value = hn::LoadU(d, values);
  const auto raised = hn::IfThenElse(hn::Lt(value, low), low, value);
  return hn::IfThenElse(hn::Gt(raised, high), high, raised);
}

void RescaleRange(const RescaleSegment segment, std::size_t begin, std::size_t end) {
  ForEachVector(begin, end, [segment](auto d, std::size_t i) HWY_ATTR {
    const auto clamped = LoadClamped(d, segment.values + i, segment.clamp);
    hn::StoreU(hn::Mul(clamped, hn::Set(d, segment.scale)), d, segment.values + i);
  });
}

// Every step needs the plain 2-norm, so only that is vectorized.
double MeasureRange(const NormSegment segment, VectorNorm norm, std::size_t begin,
                    std::size_t end) {
  if (norm.order == 2 && segment.clamp == Clamp{}) {
    return SumSquaresRange(segment.values + begin, end - begin);
  }
  double partial = norm.OfNothing();
  for (std::size_t i = begin; i < end; ++i) {
    partial = norm.Combine(partial, norm.OfValue(segment.clamp(segment.values[i])));
  }
  return partial;
}

}  // namespace
}  // namespace paramd::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace paramd::kernels::cpu {

HWY_EXPORT(ConvertRange);
HWY_EXPORT(AccumulateRange);
HWY_EXPORT(UpdateTiles);
HWY_EXPORT(RescaleRange);
HWY_EXPORT(MeasureRange);

void Convert(std::span<const ConvertSegment> segments, ThreadPool& pool) {
  ForEachRange(segments, pool, [](std::size_t /*block*/, const auto&... range) {
    HWY_DYNAMIC_DISPATCH(ConvertRange)(range...);
  });
}

void Accumulate(std::span<const AccumulateSegment> segments, ThreadPool& pool) {
  ForEachRange(segments, pool, [](std::size_t /*block*/, const auto&... range) {
    HWY_DYNAMIC_DISPATCH(AccumulateRange)(range...);
  });
}

void Update(std::span<const UpdateSegment> segments, Journal journal, ThreadPool& pool) {
  ShareRanges(segments, pool, journal.lane_count,
              [&](std::size_t worker, std::size_t /*block*/, const UpdateSegment& segment,
                  std::size_t begin, std::size_t end) {
                // A tile belongs to the range that has its first element.
                HWY_DYNAMIC_DISPATCH(UpdateTiles)
                (segment, CountTiles(begin), CountTiles(end), journal, worker);
              });
}

void UndoTornTiles(std::span<const UpdateSegment> segments, Journal journal) {
  for (const UpdateSegment& segment : segments) {
    for (std::size_t tile = 0; tile < CountTiles(segment.count); ++tile) {
      TileMark& mark = segment.marks[tile];
      if (mark == kTileUntouched || mark > journal.lane_count) continue;
      ForEachSavedArray(segment, tile, journal.lanes + (mark - 1) * kLaneFloats,
                        [](float* values, const float* saved, std::size_t count) {
                          std::copy_n(saved, count, values);
                        });
      SetMark(mark, kTileUntouched);
    }
  }
}

std::size_t JournalLanes(std::size_t elements, const ThreadPool& pool) {
  return std::min(UsefulThreads(elements / kBlockElements + 1), pool.threads());
}

void Rescale(std::span<const RescaleSegment> segments, ThreadPool& pool) {
  ForEachRange(segments, pool, [](std::size_t /*block*/, const auto&... range) {
    HWY_DYNAMIC_DISPATCH(RescaleRange)(range...);
  });
}

std::size_t MeasureWorkspace(std::span<const NormSegment> segments) {
  return (2 * segments.size()) + CountBlocks(segments);
}

void Measure(std::span<const NormSegment> segments, VectorNorm norm, std::span<double> workspace,
             ThreadPool& pool) {
  // Each range has a result of its own, and these are combined in order, so the outcome does not
  // depend on the threads. No two ranges have the same sum of their block's and segment's numbers.
  const std::span<double> of_ranges = workspace.subspan(segments.size());
  ForEachRange(segments, pool,
               [&](std::size_t block, const NormSegment& segment, auto begin, auto end) {
                 of_ranges[block + (&segment - segments.data())] =
                     HWY_DYNAMIC_DISPATCH(MeasureRange)(segment, norm, begin, end);
               });
  for (std::size_t index = 0, start = 0; index < segments.size(); ++index) {
    const std::size_t count = segments[index].count;
    workspace[index] = norm.OfNothing();
    for (std::size_t block = start / kBlockElements;
         count > 0 && block * kBlockElements < start + count; ++block) {
      workspace[index] = norm.Combine(workspace[index], of_ranges[block + index]);
    }
    start += PaddedCount(count);
  }
}

}  // namespace paramd::kernels::cpu
#endif
