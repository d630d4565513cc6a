#include "tests/cc/simulation/node_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <string>

#include "core/host_device.h"

namespace paramd::simulation {
namespace {

UniqueFd Duplicate(int fd) {
  UniqueFd copy(dup(fd));
  PARAMD_CHECK(copy.valid());
  return copy;
}

UniqueFd CopyContents(const UniqueFd& from) {
  struct stat file{};
  PARAMD_CHECK(fstat(from.get(), &file) == 0);
  std::string bytes(file.st_size, '\0');
  UniqueFd to(memfd_create("frozen", MFD_ALLOW_SEALING));
  PARAMD_CHECK(pread(from.get(), bytes.data(), bytes.size(), 0) == file.st_size);
  PARAMD_CHECK(pwrite(to.get(), bytes.data(), bytes.size(), 0) == file.st_size);
  PARAMD_CHECK(fcntl(to.get(), F_ADD_SEALS, fcntl(from.get(), F_GET_SEALS)) == 0);
  return to;
}

class TearingStream final : public Stream {
 public:
  TearingStream(std::unique_ptr<Stream> inner, Tearing tearing)
      : inner_(std::move(inner)), tearing_(std::move(tearing)) {}

  void Update(std::vector<kernels::UpdateSegment> segments, kernels::Journal journal) override {
    const std::size_t begun = tearing_.draw(segments.size());
    if (begun == 0) return inner_->Update(std::move(segments), journal);
    segments.resize(begun);
    const bool was_updated = *segments.back().marks == kernels::kTileUpdated;
    inner_->Update(segments, journal);
    PARAMD_CHECK(inner_->Record().Wait().ok());
    if (!was_updated) *segments.back().marks = 1;  // The only lane still has its old values.
    if (tearing_.forgets_journal) {
      for (const kernels::UpdateSegment& each : segments) *each.marks = kernels::kTileUntouched;
    }
    tearing_.die();
  }

  void UndoTornTiles(std::vector<kernels::UpdateSegment> segments,
                     kernels::Journal journal) override {
    inner_->UndoTornTiles(std::move(segments), journal);
    PARAMD_CHECK(inner_->Record().Wait().ok());
  }

  void Copy(View to, View from) override { inner_->Copy(to, from); }
  void Clear(View memory) override { inner_->Clear(memory); }
  void Convert(std::vector<kernels::ConvertSegment> segments) override {
    inner_->Convert(std::move(segments));
  }
  void Accumulate(std::vector<kernels::AccumulateSegment> segments) override {
    inner_->Accumulate(std::move(segments));
  }
  void Rescale(std::vector<kernels::RescaleSegment> segments) override {
    inner_->Rescale(std::move(segments));
  }
  void Measure(std::vector<kernels::NormSegment> segments, kernels::VectorNorm norm,
               View workspace) override {
    inner_->Measure(std::move(segments), norm, workspace);
  }
  absl::Status Launch(absl::FunctionRef<absl::Status(void*)> launch) override {
    return inner_->Launch(launch);
  }
  void WaitFor(Event event) override { inner_->WaitFor(std::move(event)); }
  Event Record() override { return inner_->Record(); }

 private:
  const std::unique_ptr<Stream> inner_;
  const Tearing tearing_;
};

class TearingDevice final : public Device {
 public:
  explicit TearingDevice(Tearing tearing) : tearing_(std::move(tearing)) {}

  std::unique_ptr<Stream> NewStream() override {
    return std::make_unique<TearingStream>(inner_->NewStream(), tearing_);
  }

  DeviceId id() const override { return inner_->id(); }
  absl::StatusOr<Buffer> Allocate(std::size_t bytes) override { return inner_->Allocate(bytes); }
  absl::StatusOr<Buffer> AllocateStaging(std::size_t bytes) override { return Allocate(bytes); }
  absl::StatusOr<Buffer> Pin(Buffer memory, Access /*access*/) override { return memory; }
  absl::StatusOr<Arena> AllocateArena(std::size_t bytes, Tier tier, bool exportable) override {
    return inner_->AllocateArena(bytes, tier, exportable);
  }
  absl::StatusOr<Arena> AdoptArena(UniqueFd fd, std::size_t bytes, Tier tier,
                                   bool exportable) override {
    return inner_->AdoptArena(std::move(fd), bytes, tier, exportable);
  }
  std::size_t JournalLanes(std::uint64_t elements) const override {
    return inner_->JournalLanes(elements);
  }
  std::size_t MeasureWorkspaceBytes(std::span<const kernels::NormSegment> segments) const override {
    return inner_->MeasureWorkspaceBytes(segments);
  }

 private:
  const std::shared_ptr<Device> inner_ = NewHostDevice();
  const Tearing tearing_;
};

}  // namespace

void NodeMemory::Hold(std::uint64_t id, std::vector<int> fds) {
  std::vector<UniqueFd>& held = memory_[id];
  held.clear();
  for (const int fd : fds) held.push_back(Duplicate(fd));
}

server::KeptMemory NodeMemory::Inherit() const {
  server::KeptMemory inherited;
  for (const auto& [id, fds] : memory_) {
    for (const UniqueFd& fd : fds) inherited[id].push_back(Duplicate(fd.get()));
  }
  return inherited;
}

void NodeMemory::Freeze() {
  for (auto& [id, fds] : memory_) {
    for (UniqueFd& fd : fds) fd = CopyContents(fd);
  }
}

std::shared_ptr<Device> NewTearingDevice(Tearing tearing) {
  return std::make_shared<TearingDevice>(std::move(tearing));
}

}  // namespace paramd::simulation
