#include "core/file.h"

#include <sys/stat.h>

#include <algorithm>
#include <random>
#include <span>

#include "core/checksum.h"
#include "core/file_stream.h"
#include "core/limits.h"
#include "tests/cc/expect.h"
#include "tests/cc/scratch.h"

namespace paramd {
namespace {

using absl::StatusCode;
using test::ContentOf;
using test::Fails;
using test::NamesIn;
using test::Overwrite;
using testing::ElementsAre;
using testing::IsEmpty;

std::span<const std::byte> BytesOf(const std::string& text) {
  return std::as_bytes(std::span(text));
}

std::string RandomText(std::size_t size) {
  std::minstd_rand random(size);
  std::string text(size, '\0');
  for (char& c : text) c = static_cast<char>(random());
  return text;
}

class FileTest : public testing::Test {
 protected:
  test::ScratchDirectory directory_;
  std::filesystem::path path_ = directory_ / "data";
};

TEST_F(FileTest, AtomicWriteReplacesAndLeavesNoTemporary) {
  ASSERT_OK(WriteFileAtomically(path_, "the first content"));
  ASSERT_OK(WriteFileAtomically(path_, std::string("a\0b", 3)));
  EXPECT_EQ(ReadFile(path_, 3).value(), std::string("a\0b", 3));
  EXPECT_THAT(NamesIn(directory_.path()), ElementsAre("data"));
}

TEST_F(FileTest, FailedAtomicWriteKeepsTheOldContent) {
  ASSERT_OK(WriteFileAtomically(path_, "old"));
  {
    const test::FileSizeLimit limit(100);
    EXPECT_TRUE(
        Fails(WriteFileAtomically(path_, std::string(200, 'x')), StatusCode::kOutOfRange, path_));
  }
  EXPECT_EQ(ContentOf(path_), "old");
  EXPECT_THAT(NamesIn(directory_.path()), ElementsAre("data"));
}

TEST_F(FileTest, MissingAndOversizedFilesAreRefusedByName) {
  EXPECT_TRUE(Fails(ReadFile(path_, 10), StatusCode::kNotFound, path_));
  Overwrite(path_, "eleven byte");
  EXPECT_TRUE(Fails(ReadFile(path_, 10), StatusCode::kOutOfRange, path_));
}

TEST_F(FileTest, PipeIsRefusedWithoutBlocking) {
  ASSERT_EQ(mkfifo(path_.c_str(), 0600), 0);
  EXPECT_TRUE(Fails(ReadFile(path_, 10), StatusCode::kFailedPrecondition, "not a regular file"));
}

TEST_F(FileTest, ReadPastTheEndIsDataLoss) {
  Overwrite(path_, "12345");
  std::vector<std::byte> into(4);
  EXPECT_TRUE(Fails(File::Open(path_)->ReadAt(2, into), StatusCode::kDataLoss, "is truncated"));
}

TEST_F(FileTest, CreateNeverOverwrites) {
  Overwrite(path_, "precious");
  EXPECT_TRUE(Fails(FileWriter::Create(path_, 1), StatusCode::kAlreadyExists, path_));
  EXPECT_TRUE(Fails(WriteNewFile(path_, "x"), StatusCode::kAlreadyExists, path_));
  EXPECT_EQ(ContentOf(path_), "precious");
}

TEST_F(FileTest, DirectoriesAreCreatedWithTheirParents) {
  ASSERT_OK(CreateDirectories(directory_ / "a/b/c/"));
  EXPECT_OK(CreateDirectories(directory_ / "a/b"));
  EXPECT_THAT(NamesIn(directory_ / "a/b"), ElementsAre("c"));
  Overwrite(path_, "");
  EXPECT_TRUE(
      Fails(CreateDirectories(path_ / "d"), StatusCode::kFailedPrecondition, "not a directory"));
  EXPECT_TRUE(Fails(CreateDirectories(""), StatusCode::kInvalidArgument, "empty"));
}

TEST_F(FileTest, RemoveFollowsNoLink) {
  ASSERT_OK(CreateDirectories(directory_ / "kept/inside"));
  std::filesystem::create_directory_symlink(directory_ / "kept", path_);
  ASSERT_OK(Remove(path_));
  EXPECT_OK(Remove(path_));
  EXPECT_THAT(NamesIn(directory_ / "kept"), ElementsAre("inside"));
}

TEST(ChecksumTest, IsXxh3Of128Bits) {
  EXPECT_EQ(Checksum().Hex(), "99aa06d3014798d86001c324468d497f");
}

TEST_F(FileTest, StreamsOfAnySizeRoundTrip) {
  for (const std::size_t size : {0UL, 1UL, 4095UL, 4096UL, 4097UL, 8 * kMiB, (17 * kMiB) + 5}) {
    SCOPED_TRACE(size);
    const std::string content = RandomText(size);
    const auto writer = FileWriter::Create(path_, size).value();
    for (std::size_t done = 0, count = 1; done < size; done += count, count *= 7) {
      ASSERT_OK(writer->Append(BytesOf(content).subspan(done, std::min(count, size - done))));
    }
    const FileDigest digest = writer->Finish().value();

    Checksum expected;
    expected.Add(BytesOf(content));
    EXPECT_EQ(digest.bytes, size);
    EXPECT_EQ(digest.checksum, expected.Hex());
    File file = File::Open(path_).value();
    EXPECT_EQ(ChecksumOf(file).value(), expected.Hex());
    EXPECT_TRUE(ContentOf(path_) == content);
    ASSERT_OK(Remove(path_));
  }
}

TEST_F(FileTest, UnfinishedStreamLeavesNothing) {
  {
    const auto writer = FileWriter::Create(path_, 10).value();
    ASSERT_OK(writer->Append(BytesOf("short")));
    EXPECT_TRUE(Fails(writer->Finish(), StatusCode::kInvalidArgument, "5 bytes, not 10"));
  }
  EXPECT_THAT(NamesIn(directory_.path()), IsEmpty());
}

TEST_F(FileTest, DiskThatFillsInMidStreamLeavesNothing) {
  {
    const auto writer = FileWriter::Create(path_, 9 * kMiB).value();
    const test::FileSizeLimit limit(kMiB);
    ASSERT_OK(writer->Append(BytesOf(std::string(9 * kMiB, 'x'))));  // The write is under way.
    EXPECT_TRUE(Fails(writer->Finish(), StatusCode::kOutOfRange, path_));
  }
  EXPECT_THAT(NamesIn(directory_.path()), IsEmpty());
}

}  // namespace
}  // namespace paramd
