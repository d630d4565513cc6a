#include "server/shard/logbook.h"

#include <sys/stat.h>
#include <unistd.h>

#include <random>

#include "gtest/gtest.h"

namespace paramd::server {
namespace {

absl::StatusOr<Logbook> SuccessorOf(const Logbook& book) {
  return Logbook::Adopt(UniqueFd(dup(book.fd())));
}

TEST(Logbook, ASuccessorReadsWhatWasWritten) {
  std::mt19937 random(1);
  Logbook book = Logbook::Create().value();
  std::string expected;
  for (int turn = 0; turn < 300; ++turn) {
    const std::string bytes(random() % (1U << (random() % 19)), static_cast<char>('a' + turn % 26));
    const bool appends = random() % 3 == 0;
    ASSERT_TRUE((appends ? book.Append(bytes) : book.Replace(bytes)).ok());
    if (!appends) expected.clear();
    expected += bytes;
    book = SuccessorOf(book).value();
    ASSERT_EQ(book.Read().value(), expected);
  }
}

TEST(Logbook, TakesLittleMoreMemoryThanItsContents) {
  constexpr std::size_t kBytes = 1 << 20;
  Logbook book = Logbook::Create().value();
  for (std::size_t growth = 0; growth < 50; ++growth) {
    ASSERT_TRUE(book.Replace(std::string(kBytes + growth, 'x')).ok());
  }
  struct stat file{};
  ASSERT_EQ(fstat(book.fd(), &file), 0);
  EXPECT_LT(file.st_blocks * 512, 2 * kBytes);
}

TEST(Logbook, OneThatIsCutShortIsRefused) {
  Logbook book = Logbook::Create().value();
  ASSERT_TRUE(book.Replace(std::string(100, 'x')).ok());
  ASSERT_EQ(ftruncate(book.fd(), 50), 0);
  EXPECT_TRUE(absl::IsDataLoss(SuccessorOf(book).status()));
}

}  // namespace
}  // namespace paramd::server
