#include "core/snapshot/layout.h"

#include "tests/cc/expect.h"

namespace paramd::snapshot {
namespace {

TEST(LayoutTest, NamesEscapeAsTheFormatSays) {
  const std::vector<std::pair<std::string, std::string>> cases = {{"run-1_v2.5", "run-1_v2.5"},
                                                                  {"Run", "%52un"},
                                                                  {"..", "%2E%2E"},
                                                                  {"../a", "%2E.%2Fa"},
                                                                  {"a.", "a%2E"},
                                                                  {"%41", "%2541"},
                                                                  {"é", "%C3%A9"},
                                                                  {"a b", "a%20b"},
                                                                  {std::string(1, '\0'), "%00"}};
  for (const auto& [name, escaped] : cases) {
    EXPECT_EQ(EscapeName(name), escaped);
    EXPECT_EQ(UnescapeName(escaped), name);
  }
}

TEST(LayoutTest, OtherSpellingsAreNoNames) {
  for (const char* text : {"", "Run", "%61", "%2f", "%", "a%2", "%G0", "%FF", ".a", "lost+found"}) {
    EXPECT_EQ(UnescapeName(text), std::nullopt) << text;
  }
}

TEST(LayoutTest, PoolFileNameIsNeverAPath) {
  const JobPaths paths = JobPaths::Of("root", "job").value();
  EXPECT_OK(paths.PoolFile(NewPoolFileName(v1::SnapshotFile::FROZEN)));
  for (const char* name : {"", "..", ".safetensors", "../a.safetensors", "/a.safetensors", "a"}) {
    EXPECT_TRUE(test::Fails(paths.PoolFile(name), absl::StatusCode::kInvalidArgument, name));
  }
}

}  // namespace
}  // namespace paramd::snapshot
