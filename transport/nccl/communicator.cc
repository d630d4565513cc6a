#include "transport/nccl/communicator.h"

#include <algorithm>
#include <cstdlib>
#include <future>
#include <thread>

#include "absl/strings/numbers.h"
#include "core/text.h"

namespace paramd::transport::nccl {
namespace {

using namespace std::chrono_literals;

constexpr const char* kTimeoutVariable = "PARAMD_NCCL_TIMEOUT";
// NCCL loads its kernels and probes the network when a process first joins.
constexpr auto kJoinAllowance = 60s;

// A trainer's timeout is longer, since its move may queue behind other trainers' moves that the
// shard must first give up on.
absl::StatusOr<std::chrono::duration<double>> TimeoutOf(Side side) {
  double seconds = 30;
  const char* const text = std::getenv(kTimeoutVariable);
  if (text != nullptr && (!absl::SimpleAtod(text, &seconds) || !(seconds > 0 && seconds < 1e9))) {
    return InvalidArgument("$", kTimeoutVariable, " is ", Quoted(text),
                           ", not a number of seconds");
  }
  return std::chrono::duration<double>(side == Side::kShard ? seconds : 4 * seconds);
}

}  // namespace

absl::StatusOr<Ring> AllocateRing(Device& gpu) {
  ASSIGN_OR_RETURN(Buffer memory, gpu.Allocate(kRing.bytes()));
  const std::unique_ptr<Stream> stream = gpu.NewStream();
  stream->Clear(memory.view);
  RETURN_IF_ERROR(stream->Record().Wait());
  return Ring{kRing, std::move(memory)};
}

absl::StatusOr<std::string> Communicator::NewId() {
  ASSIGN_OR_RETURN(const Library* library, Library::Load());
  UniqueId id{};
  RETURN_IF_ERROR(library->ToStatus(library->get_unique_id(&id)));
  return std::string(id.bytes.begin(), id.bytes.end());
}

Communicator::Communicator(const Library& library, Side side, Ring ring, Device& gpu,
                           std::chrono::duration<double> timeout)
    : library_(library),
      side_(side),
      ring_(std::move(ring)),
      stream_(gpu.NewStream()),
      timeout_(timeout) {}

// Even a healthy communicator is aborted, since destroying it would wait for the peer.
Communicator::~Communicator() { AbortIfFailed(absl::CancelledError()).IgnoreError(); }

absl::StatusOr<std::unique_ptr<Communicator>> Communicator::Join(const std::string& id, Side side,
                                                                 Ring ring, Device& gpu,
                                                                 const Watch& watch) {
  ASSIGN_OR_RETURN(const Library* library, Library::Load());
  ASSIGN_OR_RETURN(const auto timeout, TimeoutOf(side));
  UniqueId unique_id{};
  if (id.size() != unique_id.bytes.size()) return InvalidArgument("the NCCL id is malformed");
  std::ranges::copy(id, unique_id.bytes.begin());

  std::unique_ptr<Communicator> self(
      new Communicator(*library, side, std::move(ring), gpu, timeout));
  RETURN_IF_ERROR(self->stream_->Launch([&](void* /*stream*/) {
    Config config;
    return library->ToStatus(
        library->init_rank(&self->comm_, 2, unique_id, static_cast<int>(side), &config));
  }));
  RETURN_IF_ERROR(self->Await(Event(), Clock::now() + kJoinAllowance, watch));
  return self;
}

absl::Status Communicator::Move(const v1::FrameHeader& request, const Watch& watch) {
  RETURN_IF_ERROR(failure_);
  ASSIGN_OR_RETURN(const View slot, ring_.CheckedSlot(request.ring_slot(), request.move().bytes()));
  const Clock::time_point start = Clock::now();
  const bool sends = request.move().to_shard() == (side_ == Side::kTrainer);
  const int peer = 1 - static_cast<int>(side_);
  absl::Status status = stream_->Launch([&](void* stream) {
    void* const data = slot.KernelArgument();
    return library_.ToStatus(
        sends ? library_.send(data, slot.size(), kUint8, peer, comm_, stream)
              : library_.receive(data, slot.size(), kUint8, peer, comm_, stream));
  });
  // The kernel is on the stream only once NCCL has nothing in progress.
  if (status.ok()) status = Await(Event(), start, watch);
  if (status.ok()) status = Await(stream_->Record(), start, watch);
  return AbortIfFailed(std::move(status));
}

absl::Status Communicator::Await(const Event& done, Clock::time_point start,
                                 const Watch& watch) const {
  while (true) {
    // This is read before the error state, since an error also ends the kernel.
    const bool reached = done.Reached();
    Result state = kSuccess;
    RETURN_IF_ERROR(library_.ToStatus(library_.get_async_error(comm_, &state)));
    RETURN_IF_ERROR(library_.ToStatus(state));
    if (reached && state == kSuccess) return done.Wait();
    RETURN_IF_ERROR(watch());
    const Clock::duration waited = Clock::now() - start;
    if (waited > timeout_) {
      return Unavailable("the ", side_ == Side::kShard ? "trainer" : "shard",
                         " did not answer over NCCL within ", timeout_.count(), " s");
    }
    std::this_thread::sleep_for(std::clamp<Clock::duration>(waited / 16, 10us, 5ms));
  }
}

absl::Status Communicator::AbortIfFailed(absl::Status status) {
  if (status.ok() || comm_ == nullptr) return status;
  failure_ = status;
  // Aborting can block too. Its thread keeps the stream and the memory until the kernel has ended.
  std::promise<void> aborted;
  const std::future<void> ended = aborted.get_future();
  std::thread thread([&library = library_, comm = std::exchange(comm_, nullptr), stream = stream_,
                      memory = ring_.memory.owner, aborted = std::move(aborted)]() mutable {
    // Launch makes our GPU current. Otherwise NCCL would leave a context on GPU 0.
    stream->Launch([&](void*) { return library.ToStatus(library.abort(comm)); }).IgnoreError();
    stream->Record().Wait().IgnoreError();
    aborted.set_value();
  });
  if (ended.wait_for(5s) == std::future_status::ready) {
    thread.join();
  } else {
    thread.detach();
  }
  return status;
}

}  // namespace paramd::transport::nccl
