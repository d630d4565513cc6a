#include "core/snapshot/pieces.h"

#include <algorithm>
#include <array>
#include <random>
#include <vector>

#include "core/dtype.h"
#include "core/safetensors.h"
#include "tests/cc/expect.h"
#include "tests/cc/scratch.h"
#include "tests/cc/snapshot/reader.h"

namespace paramd::snapshot {
namespace {

using absl::StatusCode;
using test::Fails;

// One whole part of a tensor.
struct Array {
  std::string tensor;
  v1::Part part = v1::MASTER;
  v1::DType dtype = v1::F32;
  std::vector<std::uint8_t> bytes;

  bool operator==(const Array&) const = default;

  std::size_t count() const { return bytes.size() / SizeOf(dtype); }

  PieceMemory Piece(std::size_t begin, std::size_t end) {
    const std::size_t width = SizeOf(dtype);
    return {tensor, part, dtype, begin,
            View::OfHost(std::span(bytes).subspan(begin * width, (end - begin) * width))};
  }
};

Array Filled(const std::string& tensor, std::size_t count, std::uint8_t value) {
  return {.tensor = tensor, .bytes = std::vector<std::uint8_t>(count * sizeof(float), value)};
}

std::vector<Array> RandomArrays(std::mt19937& random, std::size_t tensors, std::size_t longest) {
  constexpr std::array kDTypes = {v1::F32, v1::BF16, v1::I64, v1::U8};
  std::vector<Array> arrays;
  for (std::size_t i = 0; i < tensors; ++i) {
    const std::size_t count = random() % 8 == 0 ? 0 : random() % longest;
    for (const v1::Part part : {v1::MASTER, v1::FIRST_MOMENT, v1::SECOND_MOMENT}) {
      const v1::DType dtype = kDTypes.at(random() % kDTypes.size());
      Array array{absl::StrCat("layer/", i, "/\"é\""), part, dtype,
                  std::vector<std::uint8_t>(count * SizeOf(dtype))};
      for (std::uint8_t& byte : array.bytes) byte = static_cast<std::uint8_t>(random());
      arrays.push_back(std::move(array));
      if (random() % 2 == 0) break;
    }
  }
  return arrays;
}

// Cuts each array at random, and deals the pieces to the shards.
std::vector<std::vector<PieceMemory>> Deal(std::vector<Array>& arrays, std::size_t shards,
                                           std::mt19937& random) {
  std::vector<std::vector<PieceMemory>> dealt(shards);
  for (Array& array : arrays) {
    std::vector<std::size_t> cuts = {0, array.count()};
    for (std::size_t i = random() % shards; i > 0; --i) {
      cuts.push_back(random() % (array.count() + 1));
    }
    std::ranges::sort(cuts);
    for (std::size_t i = 1; i < cuts.size(); ++i) {
      dealt[random() % shards].push_back(array.Piece(cuts[i - 1], cuts[i]));
    }
  }
  for (std::vector<PieceMemory>& pieces : dealt) std::ranges::shuffle(pieces, random);
  return dealt;
}

class PiecesTest : public testing::Test {
 protected:
  absl::Status Save(const std::vector<PieceMemory>& pieces) {
    ASSIGN_OR_RETURN(const v1::SnapshotFile file,
                     SavePieces(root_.path(), "job", v1::SnapshotFile::TRAINABLE, pieces,
                                test::ReaderOf(pieces)));
    *files_.Add() = file;
    return absl::OkStatus();
  }
  absl::Status Load(const std::vector<PieceMemory>& pieces) {
    return LoadPieces(root_.path(), "job", files_, pieces);
  }
  absl::Status Verify(int index) { return VerifyFile(root_.path(), "job", files_[index]); }
  std::filesystem::path pool() const { return root_ / "jobs/job/files"; }
  std::filesystem::path PathOf(int index) const { return pool() / files_[index].name(); }

  void ExpectRoundTrip(std::vector<Array> saved, std::mt19937& random) {
    files_.Clear();
    for (const auto& pieces : Deal(saved, 1 + (random() % 4), random)) ASSERT_OK(Save(pieces));
    for (int i = 0; i < files_.size(); ++i) ASSERT_OK(Verify(i));
    std::vector<Array> loaded = saved;
    for (Array& array : loaded) std::ranges::fill(array.bytes, 0);
    for (const auto& pieces : Deal(loaded, 1 + (random() % 4), random)) ASSERT_OK(Load(pieces));
    EXPECT_TRUE(loaded == saved);
  }

  // The first piece could be loaded, so it shows whether any memory was touched.
  void ExpectRefusedUntouched(Array wanted, const std::string& reason) {
    Array intact = Filled("intact", 4, 1);
    ASSERT_OK(Save({intact.Piece(0, 4)}));
    files_.SwapElements(0, files_.size() - 1);
    intact = Filled("intact", 4, 0);
    const Array before = wanted;
    EXPECT_TRUE(Fails(Load({intact.Piece(0, 4), wanted.Piece(0, wanted.count())}),
                      StatusCode::kFailedPrecondition, reason));
    EXPECT_EQ(intact, Filled("intact", 4, 0));
    EXPECT_EQ(wanted, before);
  }

  test::ScratchDirectory root_;
  google::protobuf::RepeatedPtrField<v1::SnapshotFile> files_;
  Array w_ = Filled("w", 10, 7);
};

TEST_F(PiecesTest, AnyLayoutRestoresIntoAnyOther) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    std::mt19937 random(seed);
    ExpectRoundTrip(RandomArrays(random, 1 + (seed % 9), seed % 2 == 0 ? 6 : 5000), random);
  }
}

TEST_F(PiecesTest, FiftyThousandTensorsRoundTrip) {
  constexpr std::size_t kTensors = 50'000;
  std::seed_seq seed{kTensors};
  std::mt19937 random(seed);
  ExpectRoundTrip(RandomArrays(random, kTensors, 8), random);
}

TEST_F(PiecesTest, EntriesAreNamedAndAlignedAsTheFormatSays) {
  Array bytes{"b", v1::MASTER, v1::U8, {1, 2, 3}};
  w_.part = v1::SECOND_MOMENT;
  ASSERT_OK(Save({bytes.Piece(0, 3), w_.Piece(4, 10)}));
  File file = File::Open(PathOf(0)).value();
  const safetensors::Header header = safetensors::ReadHeader(file).value();
  ASSERT_EQ(header.tensors.size(), 2);
  EXPECT_EQ(header.tensors[0].tensor, (safetensors::Tensor{"second_moment/4/w", v1::F32, {6}}));
  EXPECT_EQ(header.tensors[1].tensor, (safetensors::Tensor{"master/0/b", v1::U8, {3}}));
}

TEST_F(PiecesTest, EveryFlippedBitIsRefusedByFileName) {
  ASSERT_OK(Save({w_.Piece(0, 10)}));
  const std::string whole = test::ContentOf(PathOf(0));
  for (std::size_t i = 0; i < whole.size(); ++i) {
    test::Overwrite(PathOf(0), test::WithFlippedBit(whole, i));
    EXPECT_TRUE(Fails(Verify(0), StatusCode::kDataLoss, files_[0].name() + " is damaged")) << i;
  }
}

TEST_F(PiecesTest, TruncatedFileIsRefusedByName) {
  ASSERT_OK(Save({w_.Piece(0, 10)}));
  std::filesystem::resize_file(PathOf(0), files_[0].bytes() - 1);
  const std::string reason = files_[0].name() + " is truncated";
  EXPECT_TRUE(Fails(Verify(0), StatusCode::kDataLoss, reason));
  ExpectRefusedUntouched(Filled("w", 10, 0), reason);
}

TEST_F(PiecesTest, MissingFileIsRefusedByName) {
  ASSERT_OK(Save({w_.Piece(0, 10)}));
  std::filesystem::remove(PathOf(0));
  const std::string reason = files_[0].name() + " is missing";
  EXPECT_TRUE(Fails(Verify(0), StatusCode::kDataLoss, reason));
  ExpectRefusedUntouched(Filled("w", 10, 0), reason);
}

TEST_F(PiecesTest, OnlyFrozenPiecesAreLoadedFromFrozenFiles) {
  PieceMemory piece = w_.Piece(0, 10);
  ASSERT_OK(Save({piece}));
  piece.frozen = true;
  EXPECT_TRUE(Fails(Load({piece}), StatusCode::kFailedPrecondition, "a file of trainable tensors"));
  files_[0].set_content(v1::SnapshotFile::FROZEN);
  EXPECT_OK(Load({piece}));
  ExpectRefusedUntouched(Filled("w", 10, 0), "'w' is in a file of frozen tensors");
}

TEST_F(PiecesTest, GapTouchesNoMemory) {
  ASSERT_OK(Save({w_.Piece(0, 4), w_.Piece(5, 10)}));
  ExpectRefusedUntouched(Filled("w", 10, 0), "lacks element 4 of the master of 'w'");
}

TEST_F(PiecesTest, LongerTensorTouchesNoMemory) {
  ASSERT_OK(Save({w_.Piece(0, 10)}));
  ExpectRefusedUntouched(Filled("w", 11, 0), "lacks element 10");
}

TEST_F(PiecesTest, AbsentMomentTouchesNoMemory) {
  ASSERT_OK(Save({w_.Piece(0, 10)}));
  w_.part = v1::FIRST_MOMENT;
  ExpectRefusedUntouched(w_, "lacks element 0 of the first_moment of 'w'");
}

TEST_F(PiecesTest, OverlapTouchesNoMemory) {
  ASSERT_OK(Save({w_.Piece(0, 6)}));
  ASSERT_OK(Save({w_.Piece(5, 10)}));
  ExpectRefusedUntouched(Filled("w", 10, 0), "both hold element 5");
}

TEST_F(PiecesTest, OtherDTypeTouchesNoMemory) {
  w_.dtype = v1::I32;
  ASSERT_OK(Save({w_.Piece(0, 10)}));
  ExpectRefusedUntouched(Filled("w", 10, 0), "is int32 in the snapshot, not float32");
}

TEST_F(PiecesTest, BadPiecesAreRefused) {
  PieceMemory piece = w_.Piece(0, 10);
  piece.memory = piece.memory.Slice(0, 7);
  EXPECT_TRUE(Fails(Save({piece}), StatusCode::kInvalidArgument, "not whole elements"));
  piece.part = v1::WEIGHT;
  EXPECT_TRUE(Fails(Load({piece}), StatusCode::kInvalidArgument, "only the master, moments and"));
}

TEST_F(PiecesTest, FullDiskLeavesNoFile) {
  Array large = Filled("large", 100'000, 1);
  const test::FileSizeLimit limit(100'000);
  EXPECT_TRUE(Fails(Save({large.Piece(0, 100'000)}), StatusCode::kOutOfRange, "cannot write"));
  EXPECT_THAT(test::NamesIn(pool()), testing::IsEmpty());
}

}  // namespace
}  // namespace paramd::snapshot
