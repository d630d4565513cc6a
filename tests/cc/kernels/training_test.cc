// The training kernels against the reference, which the first tests pin to values worked by hand.
#include <cstdint>
#include <utility>
#include <vector>

#include "kernels/row_math.h"
#include "tests/cc/kernels/matrix.h"

namespace paramd::kernels {
namespace {

using Sizes = std::vector<std::pair<std::size_t, std::size_t>>;
constexpr FloatType kF32 = FloatType::kF32;

TEST(TrainingReference, NormalisesByHand) {
  const std::array<float, 2> x = {1, 7};  // The root of the mean square is 5, and the mean 4.
  const std::array<float, 2> weight = {2, 3};
  const auto normalised = [&](Norm::Form form) {
    std::array<float, 2> y{};
    std::array<float, kStatisticsPerRow> statistics{};
    reference::Run(NormForward{
        {form, 1, 2, {x.data()}, {weight.data()}}, 0, {}, {y.data()}, statistics.data()});
    return y;
  };
  EXPECT_FLOAT_EQ(normalised(Norm::Form::kLlama)[1], 4.2F);
  EXPECT_FLOAT_EQ(normalised(Norm::Form::kGemma)[1], 5.6F);
  EXPECT_EQ(normalised(Norm::Form::kLayer), (std::array<float, 2>{-2, 3}));
}

TEST(TrainingReference, SmoothsLabelsByHand) {
  const std::array<float, 2> logits = {0, std::log(3.0F)};  // The softmax is 1/4 and 3/4.
  const std::int64_t label = 0;
  float loss = 0;
  reference::Run(CrossEntropyForward{{.rows = 1,
                                      .classes = 2,
                                      .logits = {logits.data()},
                                      .labels = &label,
                                      .label_smoothing = 0.2F},
                                     &loss});
  EXPECT_FLOAT_EQ(loss, 0.9F * std::log(4.0F) + 0.1F * std::log(4 / 3.0F));
}

TEST(RowOffsets, HoldEitherSideOfTwoToTheThirtyOne) {
  const char start = 0;
  const auto bytes_to = [&](Input row) {
    return reinterpret_cast<std::uintptr_t>(row.data) - reinterpret_cast<std::uintptr_t>(&start);
  };
  for (const std::size_t row : {32767UL, 32768UL, 65537UL}) {
    EXPECT_EQ(bytes_to(RowOf(Input{&start, FloatType::kBF16, 65536}, row, 5)), row * 131072 + 10);
    const Heads<const void> heads{&start, kF32, 65536, 65536, 65536};
    EXPECT_EQ(bytes_to(HeadsOf(heads, row, row, row)), 3 * row * 262144);
  }
}

class Training : public OnEveryBackend {
 protected:
  // Runs `pass_for(outputs)` on the reference and on the backend, and returns what each made.
  template <typename Outputs, typename PassFor>
  std::pair<Outputs, Outputs> RunBoth(const Outputs& blank, const PassFor& pass_for) {
    std::pair<Outputs, Outputs> both(blank, blank);
    backend().Run(TrainingPass(pass_for(both.first)));
    reference::Run(pass_for(both.second));
    return both;
  }

  void CheckNorm(Norm::Form form, const Layout& layout, std::size_t rows, std::size_t width,
                 bool has_weight = true) {
    SCOPED_TRACE(testing::Message() << "form " << static_cast<int>(form) << ", " << layout << ", "
                                    << rows << " x " << width);
    const bool has_bias = form == Norm::Form::kLayer;
    const Matrix x(layout, layout.type, rows, width, 1);
    const Matrix weight(layout, layout.other_type, 1, width, 2);
    const Matrix bias(layout, layout.other_type, 1, width, 3);
    const Matrix dy(layout, layout.other_type, rows, width, 4);
    const Norm norm{form, rows, width, x.in(), has_weight ? weight.in() : Input()};

    const std::pair blank(dy, Array(kF32, rows * kStatisticsPerRow));
    const auto [got, wanted] = RunBoth(blank, [&](auto& out) {
      return NormForward{norm, 1e-2F, has_bias ? bias.in() : Input(), out.first.out(),
                         out.second.floats()};
    });
    EXPECT_TRUE(form == Norm::Form::kLlama ? CloseTwiceRounded(got.first, wanted.first, layout.type)
                                           : Close(got.first, wanted.first));
    EXPECT_TRUE(Close(got.second, wanted.second, kF32));

    const float* const statistics = wanted.second.floats();
    const auto [gradients, expected] = RunBoth(std::array{x, weight, bias}, [&](auto& out) {
      return NormBackward{norm,
                          statistics,
                          dy.in(),
                          out[0].out(),
                          has_weight ? out[1].out() : Output(),
                          has_bias ? out[2].out() : Output()};
    });
    for (std::size_t i = 0; i < 3; ++i) EXPECT_TRUE(Close(gradients[i], expected[i])) << i;
  }

  void CheckLoss(CrossEntropy loss, const Layout& layout, bool in_place) {
    SCOPED_TRACE(testing::Message() << layout << ", " << loss.classes << " classes");
    const auto last = static_cast<std::int64_t>(loss.classes) - 1;
    const std::array<std::int64_t, 7> labels = {last, -100, 0, last + 1, -1, last / 2, last};
    Matrix logits(layout, layout.type, labels.size(), loss.classes, 1);
    logits.Set(0, last, 2.5F);  // Two logits tie for the largest, and the first is the prediction.
    logits.Set(0, last / 2, 2.5F);
    logits.Set(1, 0, NAN);  // In an ignored row.
    logits.Set(5, last, NAN);
    if (last > 0 && loss.label_smoothing == 0) logits.Set(6, 0, -INFINITY);
    loss.rows = labels.size();
    loss.logits = logits.in();
    loss.labels = labels.data();

    struct Results {
      Array losses;
      Array statistics;
      std::array<std::int64_t, 7> predictions{};
    };
    auto [got, wanted] = RunBoth(
        Results{{kF32, loss.rows}, {kF32, loss.rows * kStatisticsPerRow}}, [&](Results& out) {
          return CrossEntropyForward{loss, out.losses.floats(), out.statistics.floats(),
                                     out.predictions.data()};
        });
    EXPECT_TRUE(Close(got.losses, wanted.losses, kF32));
    got.predictions[5] = wanted.predictions[5];  // A row with a NaN has no largest.
    EXPECT_EQ(got.predictions, wanted.predictions);

    const float* const statistics = got.statistics.floats();
    const Array dlosses = Array::Random(kF32, loss.rows, 2);
    const auto [gradient, expected] = RunBoth(logits, [&](Matrix& out) {
      if (in_place) loss.logits = out.in();
      return CrossEntropyBackward{loss, statistics, dlosses.floats(), in_place ? 0U : 1U,
                                  out.out()};
    });
    EXPECT_TRUE(Close(gradient, expected));
  }
};
INSTANTIATE_ON_EVERY_BACKEND(Training);

constexpr std::array kForms = {Norm::Form::kLlama, Norm::Form::kGemma, Norm::Form::kLayer};

TEST_P(Training, NormsInEveryLayout) {
  for (const Norm::Form form : kForms) {
    for (const Layout& layout : kLayouts) CheckNorm(form, layout, 5, layout.offset == 0 ? 72 : 37);
    CheckNorm(form, kLayouts[1], 3, 40, /*has_weight=*/false);
    CheckNorm(form, kLayouts[0], 0, 8);
  }
}

// The sizes range from many rows in a warp to a row that a block cannot hold, and include more rows
// than a grid takes at once.
TEST_P(Training, NormsOfEveryWidth) {
  for (const auto& [rows, width] : Sizes{{1100, 8}, {19, 520}, {3, 8200}}) {
    CheckNorm(Norm::Form::kLlama, kLayouts[1], rows, width);
  }
  for (const auto& [rows, width] : Sizes{{500, 9}, {3, 2049}, {3, 4099}}) {
    CheckNorm(Norm::Form::kLayer, kLayouts[3], rows, width);
  }
}

TEST_P(Training, GatedUnits) {
  for (const auto activation : {Glu::Activation::kSilu, Glu::Activation::kGeluTanh}) {
    for (const Layout& layout : kLayouts) {
      for (const auto& [rows, width] : Sizes{{0, 8}, {3, 1}, {3, 37}, {9, 4000}}) {
        SCOPED_TRACE(testing::Message() << layout << ", " << rows << " x " << width);
        Matrix gate(layout, layout.type, rows, width, 1);
        for (std::size_t i = 0; rows > 0 && width > 5 && i < 5; ++i) {
          gate.Set(1, i, std::array{NAN, INFINITY, -INFINITY, -200.0F, 9.0F}[i]);
        }
        const Matrix up(layout, layout.other_type, rows, width, 2);
        const Matrix dy(layout, layout.other_type, rows, width, 3);
        const Glu glu{activation, rows, width, gate.in(), up.in()};
        const auto [y, expected_y] =
            RunBoth(dy, [&](Matrix& out) { return GluForward{glu, out.out()}; });
        EXPECT_TRUE(CloseTwiceRounded(y, expected_y, layout.type));
        const auto [got, wanted] = RunBoth(std::array{gate, up}, [&](auto& out) {
          return GluBackward{glu, dy.in(), out[0].out(), out[1].out()};
        });
        EXPECT_TRUE(Close(got[0], wanted[0]));
        EXPECT_TRUE(Close(got[1], wanted[1]));
      }
    }
  }
}

TEST_P(Training, Rope) {
  constexpr std::size_t kBatch = 2;
  constexpr std::size_t kTokens = 23;
  constexpr std::size_t kQueryHeads = 9;
  constexpr std::size_t kKeyHeads = 2;
  // Queries lie token by token and keys head by head. The sines serve the whole batch.
  const auto queries = []<typename Void>(Rows<Void> rows) {
    return Heads<Void>{rows.data, rows.type, kTokens * kQueryHeads * rows.stride, rows.stride,
                       kQueryHeads * rows.stride};
  };
  const auto keys = []<typename Void>(Rows<Void> rows) {
    return Heads<Void>{rows.data, rows.type, kKeyHeads * kTokens * rows.stride,
                       kTokens * rows.stride, rows.stride};
  };
  const auto table = [](Input rows, std::size_t batch_rows) {
    return Heads<const void>{rows.data, rows.type, batch_rows * rows.stride, 0, rows.stride};
  };
  for (const Layout& layout : kLayouts) {
    for (const auto& [width, rotated] : Sizes{{80, 80}, {40, 16}, {9, 6}}) {
      for (const bool backward : {false, true}) {
        SCOPED_TRACE(testing::Message() << layout << ", " << rotated << " of " << width);
        const Matrix q(layout, layout.type, kBatch * kTokens * kQueryHeads, width, 1);
        const Matrix k(layout, layout.other_type, kBatch * kTokens * kKeyHeads, width, 2);
        const Matrix cos(layout, layout.other_type, kBatch * kTokens, rotated, 3);
        const Matrix sin(layout, layout.type, kTokens, rotated, 4);
        const auto [got, wanted] = RunBoth(std::array{q, k}, [&](auto& out) {
          return Rope{backward,
                      kBatch,
                      kTokens,
                      q.in().stride - layout.gap,
                      cos.in().stride - layout.gap,
                      table(cos.in(), kTokens),
                      table(sin.in(), 0),
                      {kQueryHeads, queries(q.in()), queries(out[0].out())},
                      {kKeyHeads, keys(k.in()), keys(out[1].out())}};
        });
        EXPECT_TRUE(Close(got[0], wanted[0]));
        EXPECT_TRUE(Close(got[1], wanted[1]));
      }
    }
  }
}

TEST_P(Training, CrossEntropy) {
  for (const Layout& layout : kLayouts) {
    CheckLoss({.classes = layout.offset == 0 ? 8200U : 4099U}, layout, /*in_place=*/layout.gap > 0);
  }
  for (const std::size_t classes : {1, 3}) CheckLoss({.classes = classes}, kLayouts[0], true);
}

TEST_P(Training, CrossEntropyWithEveryOption) {
  for (const Layout& layout : {kLayouts[1], kLayouts[5]}) {
    const std::size_t classes = 2056 + layout.offset;
    Array weights = Array::Random(kF32, classes, 5);
    for (std::size_t i = 0; i < classes; ++i) weights.Set(i, std::abs(weights[i]));
    CheckLoss({.classes = classes, .label_smoothing = 0.2F}, layout, false);
    CheckLoss({.classes = classes,
               .class_weights = weights.floats(),
               .label_smoothing = 0.1F,
               .softcap = 1.5F,
               .z_loss = 0.01F},
              layout, true);
  }
}

}  // namespace
}  // namespace paramd::kernels
