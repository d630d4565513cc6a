#include "core/placement.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "core/dtype.h"
#include "core/limits.h"
#include "core/protocol.h"
#include "core/text.h"
#include "tests/cc/expect.h"
#include "tests/cc/tensors.h"

namespace paramd {
namespace {

using test::Fails;
using test::MakeSpec;
constexpr absl::StatusCode kInvalid = absl::StatusCode::kInvalidArgument;

v1::JobSpec RandomSpec(std::mt19937& random) {
  std::vector<test::TensorPlan> plans(1 + (random() % 40));
  for (test::TensorPlan& plan : plans) {
    plan = {static_cast<std::int64_t>(random() % (1U << (random() % 23))), random() % 4 != 0,
            random() % 2 == 0 ? v1::F32 : v1::BF16};
  }
  return MakeSpec(plans, v1::ADAM);
}

// A trainer of any release must find the weights where a shard of the same protocol has them.
TEST(Placement, IsThatOfItsProtocol) {
  ASSERT_EQ(kProtocol, 3);
  const v1::JobSpec spec = MakeSpec(
      {{1000}, {300'000, true, v1::BF16}, {7, false}, {1'000'001}, {262'143}, {5}}, v1::ADAM);
  std::vector<std::string> pieces;
  for (const Placement placement(spec, 3); const Piece& piece : placement.pieces()) {
    pieces.push_back(absl::StrCat("t", piece.tensor, "[", piece.offset, "+", piece.count, "] on ",
                                  piece.shard, " at ", piece.weight_at));
  }
  EXPECT_THAT(pieces, testing::ElementsAre(
                          "t0[0+1000] on 0 at 0", "t1[0+102400] on 1 at 0",
                          "t1[102400+102400] on 2 at 0", "t1[204800+95200] on 0 at 4096",
                          "t2[0+7] on 0 at 194496", "t3[0+335872] on 0 at 196608",
                          "t3[335872+335872] on 1 at 204800", "t3[671744+328257] on 2 at 204800",
                          "t4[0+262143] on 2 at 1517888", "t5[0+5] on 0 at 1540096"));
}

TEST(Placement, PiecesTileEveryTensorAndNeverShareMemory) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const v1::JobSpec spec = RandomSpec(random);
    const auto shards = static_cast<std::uint32_t>(1 + (random() % 12));
    const Placement placement(spec, shards);
    std::vector<std::uint64_t> weights_end(shards);
    for (TensorId id = 0; std::cmp_less(id, spec.tensors_size()); ++id) {
      const std::size_t size = SizeOf(TensorOf(spec, id).dtype());
      std::uint64_t covered = 0;
      for (const Piece& piece : placement.PiecesOf(id)) {
        ASSERT_EQ(piece.offset, covered);
        ASSERT_GT(piece.count, 0);
        ASSERT_EQ(std::ranges::count(placement.PiecesOf(id), piece.shard, &Piece::shard), 1);
        ASSERT_GE(piece.weight_at, weights_end[piece.shard]);
        if (placement.PiecesOf(id).size() > 1) {
          ASSERT_EQ(piece.weight_at % kPageBytes, 0);
          ASSERT_EQ(piece.offset * size % kPageBytes, 0);
        }
        covered += piece.count;
        weights_end[piece.shard] = piece.weight_at + (piece.count * size);
      }
      ASSERT_EQ(covered, ElementCount(TensorOf(spec, id)));
    }
    for (std::uint32_t shard = 0; shard < shards; ++shard) {
      ASSERT_EQ(placement.footprint(shard).weight_bytes, weights_end[shard]);
    }
  }
}

TEST(Placement, TheArraysOfALargePieceStartAtDifferentOffsetsOfAPage) {
  const Placement placement(MakeSpec({{1 << 24, true, v1::BF16}}, v1::ADAM), 1);
  const Piece& piece = placement.pieces().front();
  std::set<std::uint64_t> offsets;
  for (const std::uint64_t at :
       {piece.weight_at, piece.master_at, placement.footprint(0).state_bytes + piece.gradient_at,
        piece.first_moment_at, piece.second_moment_at}) {
    offsets.insert(at % kPageBytes);
  }
  EXPECT_EQ(offsets.size(), 5);
}

TEST(Placement, AnElementCostsItsArraysAndNoMore) {
  constexpr std::int64_t kElements = 1 << 20;
  const auto bytes_per_element = [](bool trainable, v1::DType dtype, v1::Optimizer optimizer) {
    const Placement placement(MakeSpec({{kElements, trainable, dtype}}, optimizer), 1);
    return std::round(10.0 * placement.footprint(0).total() / kElements) / 10;
  };
  EXPECT_EQ(bytes_per_element(true, v1::F32, v1::ADAM), 16);
  EXPECT_EQ(bytes_per_element(true, v1::BF16, v1::ADAM), 18);
  EXPECT_EQ(bytes_per_element(true, v1::F32, v1::SGD_MOMENTUM), 12);
  EXPECT_EQ(bytes_per_element(true, v1::F32, v1::SGD), 8);
  EXPECT_EQ(bytes_per_element(false, v1::BF16, v1::ADAM), 2);
}

TEST(Placement, ShardsGetEvenSharesOfSmallAndLargeTensors) {
  std::vector<test::TensorPlan> plans;
  for (int layer = 0; layer < 30; ++layer) plans.insert(plans.end(), {{576}, {110592}, {331776}});
  const Placement placement(MakeSpec(plans), 3);
  const auto [least, most] =
      std::minmax({placement.footprint(0).total(), placement.footprint(1).total(),
                   placement.footprint(2).total()});
  EXPECT_LT(static_cast<double>(most) / static_cast<double>(least), 1.05);
}

TEST(Placement, OffsetsPassTwoToThe32) {
  const Placement placement(MakeSpec({{std::int64_t{3} << 32}}), 3);
  EXPECT_EQ(placement.PiecesOf(0)[2].offset, std::uint64_t{2} << 32);
}

TEST(Spec, FaultsAreNamed) {
  const auto changed = [](const auto& change) {
    v1::JobSpec spec = MakeSpec({{4}, {4}});
    change(*spec.mutable_tensors(1));
    return ValidateSpec(spec);
  };
  EXPECT_OK(changed([](auto&) {}));
  EXPECT_TRUE(Fails(changed([](auto& t) { t.add_aliases("t0"); }), kInvalid, "'t0' names two"));
  EXPECT_TRUE(
      Fails(changed([](auto& t) { t.add_shape(-1); }), kInvalid, "'t1': the shape [4, -1]"));
  EXPECT_TRUE(Fails(changed([](auto& t) { t.add_shape(1LL << 62); }), kInvalid, "too large"));
  EXPECT_TRUE(Fails(changed([](auto& t) { t.set_dtype(v1::F64); }), kInvalid, "not float64"));
  EXPECT_TRUE(Fails(changed([](auto& t) { t.set_group(1); }), kInvalid, "group 1 of 1"));
  EXPECT_TRUE(Fails(ValidateSpec(MakeSpec({})), kInvalid, "not 0"));
  v1::JobSpec spec = MakeSpec({{4}});
  (*spec.mutable_export_files())["../config.json"] = "{}";
  EXPECT_TRUE(Fails(ValidateSpec(spec), kInvalid, "not a plain file name"));
}

TEST(Text, NamesCannotDriveATerminal) {
  EXPECT_EQ(Printable("a\n\x1b[2J\xc2\x9b caf\xc3\xa9"), "a\\x0a\\x1b[2J\\u009b caf\xc3\xa9");
  EXPECT_EQ(Printable("\xff"), "\\xff");
  EXPECT_EQ(FormatBytes(3 * kGiB / 2), "1.5 GiB");
}

}  // namespace
}  // namespace paramd
