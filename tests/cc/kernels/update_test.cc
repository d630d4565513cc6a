#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "kernels/reference/optimizer.h"
#include "tests/cc/kernels/fixture.h"

namespace paramd::kernels {
namespace {

constexpr AdamOptions kAdam{.lr = 0.1, .beta1 = 0.9, .beta2 = 0.99, .eps = 1e-8};

AdamOptions WithDecay(bool decoupled) {
  AdamOptions options = kAdam;
  options.weight_decay = 0.25;
  options.decoupled_decay = decoupled;
  return options;
}

std::vector<UpdateRule> EveryKindOfRule(std::uint64_t step, double scale) {
  return {
      AdamRule(kAdam, step, scale),
      AdamRule(WithDecay(false), step, scale),
      AdamRule(WithDecay(true), step, scale),
      SgdRule({.lr = 0.1, .weight_decay = 0.25}, scale),
      SgdRule({.lr = 0.1, .momentum = 0.9}, scale),
      SgdRule({.lr = 0.1, .momentum = 0.9, .weight_decay = 0.25, .nesterov = true}, scale),
      AdagradRule({.lr = 0.1, .lr_decay = 0.5, .eps = 1e-10, .weight_decay = 0.25}, step, scale),
      LionRule({.lr = 0.1, .beta1 = 0.9, .beta2 = 0.99, .weight_decay = 0.25}, scale)};
}

struct State {
  // All arrays are aligned if `initial` is. Otherwise each has a different misalignment.
  State(Array initial, FloatType type)
      : master(std::move(initial)),
        first_moment(FloatType::kF32, master.count(), 2 * master.offset()),
        second_moment(FloatType::kF32, master.count(), 3 * master.offset()),
        weight(type, master.count(), master.offset()),
        marks(CountTiles(master.count())) {}

  // The arrays that the rule does not use are null.
  UpdateSegment Segment(const UpdateRule& rule, const Array& gradient) {
    return {rule,
            gradient.floats(),
            master.floats(),
            rule.kind == UpdateRule::Kind::kSgd ? nullptr : first_moment.floats(),
            rule.kind == UpdateRule::Kind::kAdam ? second_moment.floats() : nullptr,
            weight.type() == FloatType::kF32 ? nullptr : weight.data(),
            weight.type(),
            master.count(),
            marks.data()};
  }

  Array master;
  Array first_moment;
  Array second_moment;
  Array weight;
  std::vector<TileMark> marks;
};

struct Lanes {
  explicit Lanes(std::size_t count, std::size_t offset = 0)
      : floats(FloatType::kF32, count * kLaneFloats, offset) {}
  ~Lanes() { EXPECT_TRUE(floats.GuardsIntact()); }

  Journal journal() { return {floats.floats(), floats.count() / kLaneFloats}; }

  Array floats;
};

void ExpectIdentical(const State& actual, const State& expected) {
  EXPECT_TRUE(Identical(actual.master, expected.master));
  EXPECT_TRUE(Identical(actual.first_moment, expected.first_moment));
  EXPECT_TRUE(Identical(actual.second_moment, expected.second_moment));
  EXPECT_TRUE(Identical(actual.weight, expected.weight));
}

class UpdateTest : public OnEveryBackend {
 protected:
  // Also checks the result against the reference.
  void Step(State& state, const UpdateRule& rule, const Array& gradient) {
    State expected = state;
    const UpdateSegment segment = state.Segment(rule, gradient);
    std::ranges::fill(state.marks, kTileUntouched);
    backend().Run({segment}, lanes_.journal());
    reference::Update(expected.Segment(rule, gradient));
    ExpectIdentical(state, expected);
    EXPECT_THAT(state.marks, testing::Each(kTileUpdated));
  }

 private:
  Lanes lanes_{2};
};
INSTANTIATE_ON_EVERY_BACKEND(UpdateTest);

TEST_P(UpdateTest, MatchesTheReferenceForEveryRuleTypeLengthAndAlignment) {
  for (std::size_t kind = 0; kind < EveryKindOfRule(1, 1).size(); ++kind) {
    for (const FloatType type : kFloatTypes) {
      for (const std::size_t count : kEdgeCounts) {
        State state(Array::Random(FloatType::kF32, count, 0, count % 3), type);
        for (unsigned step = 1; step <= 3; ++step) {
          Step(state, EveryKindOfRule(step, 0.3)[kind],
               Array::Random(FloatType::kF32, count, step, step % 2));
        }
      }
    }
  }
}

TEST_P(UpdateTest, GivesWhatTorchOptimGives) {
  // From torch.optim in float64: a weight of 1 after gradients of 0.5, -1 and 2.
  const std::vector<double> expected = {0.894730243, 0.851902682, 0.825613099, 0.776828125,
                                        0.854500000, 0.530043484, 0.902867906};
  for (std::size_t kind = 0; kind < expected.size(); ++kind) {
    State state(Array::Of({1}), FloatType::kF32);
    std::uint64_t step = 0;
    for (const float gradient : {0.5F, -1.0F, 2.0F}) {
      Step(state, EveryKindOfRule(++step, 0.125)[kind], Array::Of({8 * gradient}));
    }
    EXPECT_NEAR(state.master[0], expected[kind], 3e-7) << "rule " << kind;  // A few ulps.
  }
}

TEST_P(UpdateTest, LionMovesByTheSignOfABlendAndNotAtAllForZero) {
  const UpdateRule rule = LionRule({.lr = 0.25, .beta1 = 0.5, .beta2 = 0.75}, 1);
  State state(Array::Of({1, 1, 1}), FloatType::kF32);
  Step(state, rule, Array::Of({8, 8, 0}));
  Step(state, rule, Array::Of({-1, -3, 0}));  // Against moments of 2, 2 and 0.
  EXPECT_TRUE(Identical(state.master, Array::Of({0.5, 1, 1})));
  EXPECT_TRUE(Identical(state.first_moment, Array::Of({1.25, 0.75, 0})));
}

TEST_P(UpdateTest, ALaunchOfManySegmentsUpdatesEachByItsOwnRule) {
  const std::vector<UpdateRule> rules = EveryKindOfRule(1, 0.3);
  const Array gradient = Array::Random(FloatType::kF32, kThreadedCount, 1, /*offset=*/0);
  std::vector<std::size_t> counts = {5, 0, kThreadedCount, 4096, 4097};
  for (std::size_t count = 0; count < 100; ++count) counts.push_back(count % 7 * count);
  std::vector<State> initial;
  initial.reserve(counts.size());
  for (const std::size_t count : counts) {
    initial.emplace_back(Array::Random(FloatType::kF32, count, 2, /*offset=*/0), FloatType::kBF16);
  }
  std::vector<State> expected = initial;
  for (std::size_t i = 0; i < counts.size(); ++i) {
    reference::Update(expected[i].Segment(rules[i % rules.size()], gradient));
  }
  // The launch has work for more workers than one lane allows.
  for (const std::size_t lane_count : {1, 5}) {
    std::vector<State> actual = initial;
    std::vector<UpdateSegment> segments;
    segments.reserve(counts.size());
    for (std::size_t i = 0; i < counts.size(); ++i) {
      segments.push_back(actual[i].Segment(rules[i % rules.size()], gradient));
    }
    backend().Run(segments, Lanes(lane_count).journal());
    for (std::size_t i = 0; i < actual.size(); ++i) ExpectIdentical(actual[i], expected[i]);
  }
}

TEST_P(UpdateTest, ANanGradientReachesTheWeight) {
  Array gradient(FloatType::kF32, 17);
  gradient.Set(2, std::numeric_limits<float>::quiet_NaN());
  for (const UpdateRule& rule : EveryKindOfRule(1, 1)) {
    State state(Array::Random(FloatType::kF32, 17, 1), FloatType::kF16);
    Step(state, rule, gradient);
    EXPECT_TRUE(std::isnan(state.weight[2]));
    EXPECT_TRUE(std::isfinite(state.weight[3]));
  }
}

TEST_P(UpdateTest, AnInfiniteWeightWithoutDecayStaysInfinite) {
  const Array mask = Array::Of(std::vector(17, -std::numeric_limits<float>::infinity()));
  State state(mask, FloatType::kBF16);
  Step(state, AdamRule(kAdam, 1, 1), Array(FloatType::kF32, 17));
  EXPECT_TRUE(Identical(state.weight, mask));
}

TEST_P(UpdateTest, IdleMomentsReachZeroInsteadOfStickingAsDenormals) {
  const Array zeros(FloatType::kF32, 17);
  State state(zeros, FloatType::kF32);
  state.first_moment = state.second_moment = Array::Of(std::vector(17, 2e-38F));
  for (std::uint64_t step = 1; step <= 60; ++step) Step(state, AdamRule(kAdam, step, 1), zeros);
  EXPECT_TRUE(Identical(state.first_moment, zeros));
  EXPECT_TRUE(Identical(state.second_moment, zeros));
}

TEST_P(UpdateTest, DenormalMomentsAreKeptWhereEpsWouldNotHideTheirLoss) {
  AdamOptions options = kAdam;
  options.eps = 1e-30;
  State state(Array(FloatType::kF32, 17), FloatType::kF32);
  Step(state, AdamRule(options, 1, 1), Array::Of(std::vector(17, 1e-20F)));
  EXPECT_EQ(std::fpclassify(state.second_moment[0]), FP_SUBNORMAL);
}

using JournalTest = OnEveryBackend;
INSTANTIATE_ON_EVERY_BACKEND(JournalTest);

// Returns a state in mid-training. Its second moments are positive, as are Adagrad's first ones.
State Trained(std::size_t count, std::size_t offset) {
  State state(Array::Random(FloatType::kF32, count, 1, offset), FloatType::kBF16);
  for (std::size_t i = 0; i < count; ++i) {
    state.first_moment.Set(i, state.master[i] + 3);
    state.second_moment.Set(i, state.master[i] + 7);
  }
  return state;
}

// Returns the arrays that an update changes, in the order of a lane.
std::vector<float*> SavedArrays(const UpdateSegment& segment) {
  std::vector<float*> arrays = {segment.master, segment.first_moment, segment.second_moment};
  std::erase(arrays, nullptr);
  return arrays;
}

// Leaves a tile as a worker does that is killed while it writes.
void Tear(const UpdateSegment& segment, std::size_t tile, Journal journal, std::size_t lane) {
  const std::size_t begin = tile * kTileElements;
  const std::size_t count = std::min(kTileElements, segment.count - begin);
  float* saved = journal.lanes + lane * kLaneFloats;
  for (float* array : SavedArrays(segment)) {
    std::copy_n(array + begin, count, saved);
    std::fill_n(array + begin, count, std::numeric_limits<float>::quiet_NaN());
    saved += kTileElements;
  }
  segment.marks[tile] = lane + 1;
}

TEST_P(JournalTest, RepeatingAnUpdateChangesNothing) {
  constexpr std::size_t kCount = 2 * kTileElements + 5;
  const Array gradient = Array::Random(FloatType::kF32, kCount, 2, /*offset=*/0);
  Lanes lanes(2);
  for (const UpdateRule& rule : EveryKindOfRule(2, 0.3)) {
    State state = Trained(kCount, 0);
    State expected = state;
    reference::Update(expected.Segment(rule, gradient));
    backend().Run({state.Segment(rule, gradient)}, lanes.journal());
    backend().UndoTornTiles({state.Segment(rule, gradient)}, lanes.journal());
    backend().Run({state.Segment(rule, gradient)}, lanes.journal());
    ExpectIdentical(state, expected);
  }
}

TEST_P(JournalTest, WhatAnUpdateSavesIsEnoughToUndoItsTile) {
  for (const UpdateRule& rule : EveryKindOfRule(2, 0.3)) {
    for (const std::size_t count : {std::size_t{1}, kTileElements - 1, kTileElements}) {
      for (const std::size_t lane_offset : {0, 1}) {
        const Array gradient = Array::Random(FloatType::kF32, kTileElements + count, 2, 0);
        State state = Trained(gradient.count(), 0);
        State expected = state;
        Lanes lane(1, lane_offset);
        state.marks[0] = kTileUpdated;
        backend().Run({state.Segment(rule, gradient)}, lane.journal());
        ASSERT_FALSE(Identical(state.master, expected.master));
        state.marks[1] = 1;  // As if the kill came just before the last store.
        backend().UndoTornTiles({state.Segment(rule, gradient)}, lane.journal());
        expected.weight = state.weight;
        ExpectIdentical(state, expected);
        EXPECT_THAT(state.marks, testing::ElementsAre(kTileUpdated, kTileUntouched));
      }
    }
  }
}

TEST_P(JournalTest, AnUpdateWithTornTilesEndsAsAnUnbrokenOneDoes) {
  for (const UpdateRule& rule : EveryKindOfRule(2, 0.3)) {
    for (const std::size_t last : {std::size_t{1}, std::size_t{1031}, kTileElements}) {
      const Array gradient = Array::Random(FloatType::kF32, 3 * kTileElements + last, 2, 0);
      State state = Trained(gradient.count(), last % 2);
      State expected = state;
      reference::Update(expected.Segment(rule, gradient));

      // Tile 0 is updated, tile 2 is untouched, and the other two are torn.
      Lanes lanes(2);
      const UpdateSegment segment = state.Segment(rule, gradient);
      UpdateSegment first_tile = segment;
      first_tile.count = kTileElements;
      backend().Run({first_tile}, lanes.journal());
      Tear(segment, 1, lanes.journal(), 1);
      Tear(segment, 3, lanes.journal(), 0);

      backend().UndoTornTiles({segment}, lanes.journal());
      EXPECT_THAT(state.marks, testing::ElementsAre(kTileUpdated, 0, 0, 0));
      backend().Run({segment}, lanes.journal());
      ExpectIdentical(state, expected);
    }
  }
}

}  // namespace
}  // namespace paramd::kernels
