#include "server/shard/capture.h"

#include <algorithm>
#include <cstring>

#include "core/placement.h"
#include "core/status.h"

namespace paramd::server {
namespace {

absl::Status CopyOut(Stager& stager, View from, std::span<std::byte> into) {
  return stager.Read(from, [&](std::uint64_t offset, std::span<std::byte> part) {
    std::memcpy(&into[offset], part.data(), part.size());
    return absl::OkStatus();
  });
}

}  // namespace

Capture::Capture(std::shared_ptr<Device> device, Owner memory, std::vector<View> arrays,
                 std::size_t changing, std::shared_ptr<Budget> budget)
    : device_(std::move(device)),
      arrays_(std::move(arrays)),
      budget_(std::move(budget)),
      memory_(std::move(memory)),
      stager_(device_.get()) {
  for (const View& array : std::span(arrays_).first(changing)) {
    first_block_.push_back(blocks_.size());
    for (std::size_t offset = 0; offset < array.size(); offset += kBlockBytes) {
      blocks_.push_back({array.Slice(offset, std::min(kBlockBytes, array.size() - offset))});
    }
  }
  copied_from_ = blocks_.size();
}

absl::Status Capture::Read(std::size_t array, std::uint64_t offset, std::span<std::byte> into) {
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(ended_);
  if (array >= first_block_.size()) {
    return CopyOut(stager_, arrays_[array].Slice(offset, into.size()), into);
  }
  while (!into.empty()) {
    PARAMD_CHECK(first_block_[array] + (offset / kBlockBytes) == written_until_);
    Block& block = blocks_[written_until_];
    const View source = block.copy ? block.copy->view : block.live;
    const std::size_t begin = offset % kBlockBytes;
    const std::size_t count = std::min(into.size(), source.size() - begin);
    RETURN_IF_ERROR(CopyOut(stager_, source.Slice(begin, count), into));
    offset += count;
    into = into.subspan(count);
    if (begin + count == source.size()) {
      block.copy.reset();
      ++written_until_;
      advanced_.NotifyAll();
    }
  }
  return absl::OkStatus();
}

std::optional<Buffer> Capture::AwaitRoom(View& live, Buffer& slab) {
  const MutexLock lock(mutex_);
  for (; ended_.ok() && copied_from_ > written_until_; advanced_.Wait(mutex_)) {
    live = blocks_[copied_from_ - 1].live;
    if (slab.view.size() < live.size()) {
      slab = {};
      // Small blocks share one allocation, so that it gets huge pages. Faulting in small pages
      // would cost more than the copy.
      std::size_t bytes = 0;
      for (std::size_t end = copied_from_; end > written_until_; --end) {
        const std::size_t more = blocks_[end - 1].live.size();
        if (bytes + more > kBlockBytes) break;
        bytes += more;
      }
      std::optional<Buffer> fresh = budget_->Allocate(bytes);
      if (!fresh) fresh = budget_->Allocate(live.size());
      if (!fresh) continue;
      slab = *std::move(fresh);
    }
    Buffer room = slab.Slice(0, live.size());
    slab = slab.Slice(live.size(), slab.view.size() - live.size());
    return room;
  }
  return std::nullopt;
}

void Capture::Preserve() {
  Stager stager(device_.get());
  View live;
  Buffer slab;
  while (std::optional<Buffer> copy = AwaitRoom(live, slab)) {
    // The copy runs outside the lock, so that the writer can keep the disk busy.
    const absl::Status copied = CopyOut(stager, live, copy->view.HostBytes());
    if (!copied.ok()) return End(copied);
    const MutexLock lock(mutex_);
    if (ended_.ok() && copied_from_ > written_until_)
      blocks_[--copied_from_].copy = std::move(copy);
  }
}

void Capture::End(const absl::Status& reason) {
  const MutexLock lock(mutex_);
  ended_.Update(reason);
  blocks_ = {};
  stager_ = Stager();
  memory_.reset();
  advanced_.NotifyAll();
}

}  // namespace paramd::server
