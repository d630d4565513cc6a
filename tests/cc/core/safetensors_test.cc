#include "core/safetensors.h"

#include <utility>

#include "tests/cc/expect.h"
#include "tests/cc/scratch.h"

namespace paramd::safetensors {
namespace {

using absl::StatusCode;
using test::Fails;

class SafetensorsTest : public testing::Test {
 protected:
  absl::Status Write(const std::vector<Tensor>& tensors, const std::string& data) {
    ASSIGN_OR_RETURN(const auto writer, Create(path_, tensors, {{"format", "pt"}}));
    RETURN_IF_ERROR(writer->Append(std::as_bytes(std::span(data))));
    return writer->Finish().status();
  }

  absl::StatusOr<Header> Read() {
    ASSIGN_OR_RETURN(File file, File::Open(path_));
    return ReadHeader(file);
  }

  test::ScratchDirectory directory_;
  std::filesystem::path path_ = directory_ / "x.safetensors";
};

TEST_F(SafetensorsTest, ScalarsEmptyTensorsAndOddNamesRoundTrip) {
  const std::vector<Tensor> tensors = {{"scalar", v1::I64, {}},
                                       {"empty", v1::F32, {3, 0}},
                                       {std::string("\"\\\n\0é", 6), v1::BF16, {2, 1}},
                                       {"flag", v1::BOOL, {1}}};
  ASSERT_OK(Write(tensors, "12345678abcd\1"));

  const Header header = Read().value();
  const std::string content = test::ContentOf(path_);
  const std::vector<std::string> data = {"12345678", "", "abcd", "\1"};
  ASSERT_EQ(header.tensors.size(), tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    EXPECT_EQ(header.tensors[i].tensor, tensors[i]);
    EXPECT_EQ(content.substr(header.tensors[i].offset, header.tensors[i].bytes), data[i]);
  }
  EXPECT_EQ(header.tensors[0].offset % 8, 0);
  EXPECT_EQ(header.metadata, (Metadata{{"format", "pt"}}));
}

TEST_F(SafetensorsTest, WriterRefusesWhatNoReaderAccepts) {
  const std::vector<std::pair<std::vector<Tensor>, std::string>> cases = {
      {{{"a", v1::U8, {1}}, {"a", v1::U8, {1}}}, "'a' is repeated"},
      {{{"__metadata__", v1::U8, {1}}}, "reserved"},
      {{{"\xff", v1::U8, {1}}}, "not UTF-8"},
      {{{"\xed\xa0\x80", v1::U8, {1}}}, "not UTF-8"},
      {{{"a", v1::DTYPE_UNSPECIFIED, {1}}}, "no known dtype"},
      {{{"a", v1::U8, {-1}}}, "negative"},
      {{{"a", v1::U8, {2}}}, "bytes, not"},
  };
  for (const auto& [tensors, reason] : cases) {
    EXPECT_TRUE(Fails(Write(tensors, "x"), StatusCode::kInvalidArgument, reason));
    EXPECT_THAT(test::NamesIn(directory_.path()), testing::IsEmpty());
  }
}

TEST_F(SafetensorsTest, FileOfAnyOtherLengthIsRefusedByName) {
  ASSERT_OK(Write({{"a", v1::F32, {2}}}, "12345678"));
  const std::string whole = test::ContentOf(path_);
  for (std::size_t size = 0; size <= whole.size() + 1; ++size) {
    if (size == whole.size()) continue;
    test::Overwrite(path_, (whole + " ").substr(0, size));
    EXPECT_TRUE(Fails(Read(), StatusCode::kDataLoss, path_)) << size;
  }
}

TEST_F(SafetensorsTest, AbsurdHeaderLengthIsRefused) {
  test::Overwrite(path_, std::string(8, '\xff') + "{}");
  EXPECT_TRUE(Fails(Read(), StatusCode::kDataLoss, "claims a header"));
}

TEST(SafetensorsHeaderTest, KeysMayComeInAnyOrder) {
  const absl::StatusOr<Header> header = ParseHeader(
      R"({"b": {"data_offsets": [1, 4], "shape": [3], "dtype": "I8"}, "__metadata__": null,
          "a": {"shape": [], "dtype": "U8", "data_offsets": [0, 1]}}   )",
      4);
  ASSERT_OK(header);
  ASSERT_EQ(header->tensors.size(), 2);
  EXPECT_EQ(header->tensors[0].tensor, (Tensor{"a", v1::U8, {}}));
  EXPECT_EQ(header->tensors[1].tensor, (Tensor{"b", v1::I8, {3}}));
}

TEST(SafetensorsHeaderTest, MalformedHeadersAreRefusedWithTheReason) {
  const auto entry = [](const char* name, const char* dtype, const char* shape,
                        const char* offsets) {
    return absl::StrCat("\"", name, R"(":{"dtype":")", dtype, R"(","shape":)", shape,
                        R"(,"data_offsets":)", offsets, "}");
  };
  const auto object = [](const std::string& entries) { return "{" + entries + "}"; };
  const std::string good = entry("a", "U8", "[4]", "[0,4]");
  ASSERT_OK(ParseHeader(object(good), 4));

  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "not a JSON object"},
      {" " + object(good), "not a JSON object"},
      {object(good) + std::string("\0x", 2), "not a JSON object"},
      {object(good) + "x", "not JSON"},
      {"{" + good, "not JSON"},
      {object(entry("\xff", "U8", "[4]", "[0,4]")), "not JSON"},
      {object(good + "," + good), "repeats the key 'a'"},
      {R"({"a":{"shape":[4],"shape":[4]}})", "repeats the key 'shape'"},
      {R"({"a":{"shape":[4],"dtype":"U8"}})", "lacks"},
      {R"({"a":{"colour":"red"}})", "out of place"},
      {R"({"a":1})", "out of place"},
      {R"({"__metadata__":{"a":1}})", "out of place"},
      {R"({"a":{"shape":)" + std::string(100'000, '['), "out of place"},
      {object(entry("a", "F4", "[4]", "[0,4]")), "unsupported dtype 'F4'"},
      {object(entry("a", "DTYPE_UNSPECIFIED", "[4]", "[0,4]")), "unsupported dtype"},
      {object(entry("a", "U8", "[-4]", "[0,4]")), "negative"},
      {object(entry("a", "U8", "[4.0]", "[0,4]")), "real number"},
      {object(entry("a", "U8", "[4611686018427387905,4]", "[0,4]")), "too large"},
      {object(entry("a", "U8", "[1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,4]", "[0,4]")), "long list"},
      {object(entry("a", "F32", "[4]", "[0,4]")), "not [4] of float32"},
      {object(entry("a", "U8", "[4]", "[4,0]")), "not a range"},
      {object(entry("a", "U8", "[4]", "[0,4,4]")), "not a range"},
      {object(entry("a", "U8", "[3]", "[1,4]")), "gap or an overlap"},
      {object(good + "," + entry("b", "U8", "[2]", "[2,4]")), "gap or an overlap"},
      {object(entry("a", "U8", "[3]", "[0,3]")), "describes 3"},
  };
  for (const auto& [json, reason] : cases) {
    EXPECT_TRUE(Fails(ParseHeader(json, 4), StatusCode::kDataLoss, reason)) << json.substr(0, 200);
  }
}

}  // namespace
}  // namespace paramd::safetensors
