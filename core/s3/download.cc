#include "core/s3/download.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <future>
#include <utility>

#include "core/limits.h"
#include "core/s3/objects.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::s3 {
namespace {

constexpr std::uint64_t kShortestRange = 256 * kKiB;
constexpr std::uint64_t kLongestRange = 8 * kMiB;
constexpr std::uint64_t kRangesAhead = 8;

// The farther it has read without a jump, the farther it fetches ahead. So a scan uses several
// connections, while at most half of what is fetched for a header or a share goes to waste.
class ObjectSource final : public Source {
 public:
  ObjectSource(std::filesystem::path path, Facts facts)
      : path_(std::move(path)), facts_(std::move(facts)) {}

  const std::filesystem::path& path() const override { return path_; }
  absl::StatusOr<std::uint64_t> Size() const override { return facts_.bytes; }
  absl::StatusOr<std::int64_t> ModifiedUnixNs() const override { return facts_.modified_unix_ns; }
  void ExpectFreshScan() override { ranges_.clear(); }

  absl::Status ReadAt(std::uint64_t offset, std::span<std::byte> into) override {
    while (!into.empty()) {
      if (offset >= facts_.bytes)
        return DataLoss(Printable(path_), " is truncated: it has no byte ", offset);
      FetchFrom(offset, into.size());
      const Range range = ranges_.front();
      const absl::StatusOr<std::string>& bytes = range.bytes.get();
      if (!bytes.ok()) ranges_.clear();
      RETURN_IF_ERROR(bytes.status());
      const std::size_t count = std::min(into.size(), range.end - offset);
      std::memcpy(into.data(), &(*bytes)[offset - range.begin], count);
      offset += count;
      used_ += count;
      into = into.subspan(count);
    }
    return absl::OkStatus();
  }

 private:
  struct Range {
    std::uint64_t begin;
    std::uint64_t end;
    std::shared_future<absl::StatusOr<std::string>> bytes;
  };

  // Leaves the range with `offset` at the front.
  void FetchFrom(std::uint64_t offset, std::uint64_t wanted) {
    const bool is_jump =
        ranges_.empty() || offset < ranges_.front().begin || offset > ranges_.back().end;
    if (is_jump) {
      ranges_.clear();
      used_ = 0;
    }
    while (!ranges_.empty() && ranges_.front().end <= offset) ranges_.pop_front();
    const std::uint64_t ahead = std::min(std::max(used_, wanted), kRangesAhead * kLongestRange);
    const std::uint64_t length = std::clamp(ahead / kRangesAhead, kShortestRange, kLongestRange);
    std::uint64_t begin = ranges_.empty() ? offset : ranges_.back().end;
    for (; begin < std::min(offset + ahead, facts_.bytes) && ranges_.size() < kRangesAhead;
         begin += length) {
      const std::uint64_t end = std::min(begin + length, facts_.bytes);
      // If no thread can start, the range is fetched when it is needed.
      ranges_.push_back({begin, end,
                         std::async(std::launch::async | std::launch::deferred,
                                    &ObjectSource::FetchRange, this, begin, end)});
    }
  }

  absl::StatusOr<std::string> FetchRange(std::uint64_t begin, std::uint64_t end) const {
    ASSIGN_OR_RETURN(HttpReply reply,
                     Perform({.verb = "read",
                              .method = "GET",
                              .path = path_,
                              .headers = {"if-match: " + facts_.etag,
                                          absl::StrCat("range: bytes=", begin, "-", end - 1)},
                              .max_reply_bytes = end - begin}));
    if (reply.body.size() == end - begin) return std::move(reply.body);
    return DataLoss("cannot read ", Printable(path_), ": ", reply.body.size(),
                    " bytes came for a range of ", end - begin);
  }

  const std::filesystem::path path_;
  const Facts facts_;
  std::uint64_t used_ = 0;  // The bytes that were read since the last jump.
  // They adjoin each other. They come last, since their threads use the other members.
  std::deque<Range> ranges_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Source>> OpenObject(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(Facts facts, Examine(path));
  return std::make_unique<ObjectSource>(path, std::move(facts));
}

}  // namespace paramd::s3
