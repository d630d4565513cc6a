// A process is killed in mid-update, and another finishes its work in the same memory.
#include <fcntl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <random>
#include <thread>

#include "core/host_device.h"
#include "tests/cc/child.h"
#include "tests/cc/device.h"
#include "tests/cc/device/emulated.h"
#include "tests/cc/expect.h"

namespace paramd::test {
namespace {

using kernels::TileMark;

// The state's arena, then the journal's.
using Descriptors = std::array<int, 2>;

// A few steps of Adam on two tensors. Each step has its own marks, so the marks alone say how far
// the training came.
class Training {
 public:
  static Training Start(Device& device, Tier tier) {
    Training training(device);
    training.state_ = device.AllocateArena(training.StateBytes(), tier, false).value();
    training.journal_ = device.AllocateArena(training.JournalBytes(), Tier::kDevice, false).value();
    std::vector<float> values(2 * training.count_);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 1009) - 500;
    const View from = View::OfHost(std::span(values));
    EXPECT_OK(CopyNow(*training.stream_, training.state_.memory.view.Slice(0, from.size()), from));
    return training;
  }

  static Training Adopt(Device& device, Tier tier, Descriptors fds) {
    Training training(device);
    training.state_ =
        device.AdoptArena(UniqueFd(fds[0]), training.StateBytes(), tier, false).value();
    training.journal_ =
        device.AdoptArena(UniqueFd(fds[1]), training.JournalBytes(), Tier::kDevice, false).value();
    return training;
  }

  Descriptors descriptors() const {
    return {state_.lasting_fd.value(), journal_.lasting_fd.value()};
  }

  absl::Status Finish() {
    for (std::size_t step = 0; step < steps_; ++step)
      stream_->UndoTornTiles(Segments(step), journal());
    for (std::size_t step = 0; step < steps_; ++step) stream_->Update(Segments(step), journal());
    return stream_->Record().Wait();
  }

  bool HasTornTile() const {
    const auto marks = ValuesOf<TileMark>(journal_.memory.Slice(LaneBytes(), MarkBytes()));
    return std::ranges::any_of(marks, [](TileMark mark) {
      return mark != kernels::kTileUntouched && mark != kernels::kTileUpdated;
    });
  }

  std::vector<std::uint16_t> Bits() const { return ValuesOf<std::uint16_t>(state_.memory); }

 private:
  static constexpr std::size_t kSmallCount = 1028;

  // The sizes give work to several workers, for long enough that a kill can land in it.
  explicit Training(Device& device)
      : count_(kSmallCount + (OnEmulatedGpu() ? 8 : 160) * kernels::kTileElements),
        steps_(OnEmulatedGpu() ? 3 : 32),
        stream_(device.NewStream()) {}

  // The gradient, the master, two moments and the bf16 weights.
  std::size_t StateBytes() const { return count_ * (4 * sizeof(float) + 2); }
  static std::size_t LaneBytes() { return kLanes * kernels::kLaneBytes; }
  std::size_t MarkBytes() const { return steps_ * kernels::CountTiles(count_) * sizeof(TileMark); }
  std::size_t JournalBytes() const { return LaneBytes() + MarkBytes(); }

  kernels::Journal journal() const {
    return {journal_.memory.view.KernelArgument<float>(), kLanes};
  }

  std::vector<kernels::UpdateSegment> Segments(std::size_t step) const {
    const auto rule =
        kernels::AdamRule({.lr = 0.1, .beta1 = 0.9, .beta2 = 0.99, .eps = 1e-8}, step + 1, 1);
    auto* const floats = state_.memory.view.KernelArgument<float>();
    auto* const weights = reinterpret_cast<std::uint16_t*>(floats + 4 * count_);
    auto* const marks =
        journal_.memory.view.Slice(LaneBytes(), MarkBytes()).KernelArgument<TileMark>() +
        step * kernels::CountTiles(count_);
    const auto segment = [&](std::size_t begin, std::size_t end) -> kernels::UpdateSegment {
      float* const at = floats + begin;
      return {rule,
              at,
              at + count_,
              at + 2 * count_,
              at + 3 * count_,
              weights + begin,
              kernels::FloatType::kBF16,
              end - begin,
              marks + kernels::CountTiles(begin)};
    };
    return {segment(0, kSmallCount), segment(kSmallCount, count_)};
  }

  static constexpr std::size_t kLanes = 2;

  std::size_t count_;
  std::size_t steps_;
  Arena state_;
  Arena journal_;
  std::unique_ptr<Stream> stream_;
};

// A message of one byte that carries the descriptors.
struct Envelope {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(Descriptors))> control{};
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
};

void Send(int socket, Descriptors fds) {
  Envelope envelope;
  cmsghdr* const header = CMSG_FIRSTHDR(&envelope.message);
  *header = {.cmsg_len = CMSG_LEN(sizeof(fds)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  std::memcpy(CMSG_DATA(header), fds.data(), sizeof(fds));
  PARAMD_CHECK(sendmsg(socket, &envelope.message, 0) == 1);
}

Descriptors Receive(int socket) {
  Envelope envelope;
  PARAMD_CHECK(recvmsg(socket, &envelope.message, MSG_CMSG_CLOEXEC) == 1);
  Descriptors fds{};
  std::memcpy(fds.data(), CMSG_DATA(CMSG_FIRSTHDR(&envelope.message)), sizeof(fds));
  return fds;
}

// The child is this same test, which finds its end of a socket in this variable.
constexpr const char* kSocketVariable = "PARAMD_TEST_VICTIM_SOCKET";

class Kills : public testing::TestWithParam<Tier> {
 protected:
  [[noreturn]] void BeVictim(int socket) {
    Training training = Training::Start(*device_, GetParam());
    Send(socket, training.descriptors());
    PARAMD_CHECK(training.Finish().ok());
    char byte = 0;
    _exit(static_cast<int>(read(socket, &byte, 1)));  // Waits for the kill, or the parent's end.
  }

  // Returns what a child leaves that is killed so long after it began to train.
  Training KillVictimAfter(std::chrono::duration<double> delay) {
    std::array<int, 2> ends{};
    PARAMD_CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
    const UniqueFd ours(ends[0]);
    PARAMD_CHECK(fcntl(ours.get(), F_SETFD, FD_CLOEXEC) == 0);
    const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
    Child child(std::filesystem::read_symlink("/proc/self/exe").filename(),
                {absl::StrCat("--gtest_filter=", test.test_suite_name(), ".", test.name())},
                {absl::StrCat(kSocketVariable, "=", ends[1])});
    close(ends[1]);
    const Descriptors fds = Receive(ours.get());
    std::this_thread::sleep_for(delay);
    child.Signal(SIGKILL);
    EXPECT_EQ(child.Wait(), -SIGKILL);
    return Training::Adopt(*device_, GetParam(), fds);
  }

  const std::shared_ptr<Device> device_ = OnGpu() ? TestDevice() : NewHostDevice(2);
};

INSTANTIATE_TEST_SUITE_P(, Kills, testing::Values(Tier::kDevice, Tier::kPinnedHost),
                         [](const auto& test) {
                           return test.param == Tier::kDevice ? "Device" : "PinnedHost";
                         });

TEST_P(Kills, ASuccessorEndsOnTheBitsOfAnUnbrokenRun) {
  if (const char* socket = std::getenv(kSocketVariable)) BeVictim(std::stoi(socket));

  Training unbroken = Training::Start(*device_, GetParam());
  const auto start = std::chrono::steady_clock::now();
  ASSERT_OK(unbroken.Finish());
  const auto duration = std::chrono::steady_clock::now() - start;
  const std::vector<std::uint16_t> expected = unbroken.Bits();

  // A real driver may let a running kernel finish, in which case no kill tears a tile.
  const int least_torn = OnGpu() && !OnEmulatedGpu() ? 0 : 5;
  const int least_kills = OnGpu() ? 10 : 30;
  std::minstd_rand engine(1);
  int kills = 0;
  int torn = 0;
  for (; kills < least_kills || (torn < least_torn && kills < 300); ++kills) {
    Training training =
        KillVictimAfter(duration * std::uniform_real_distribution(0.0, 1.0)(engine));
    torn += training.HasTornTile() ? 1 : 0;
    ASSERT_OK(training.Finish());
    ASSERT_TRUE(training.Bits() == expected) << "after kill " << kills;
  }
  std::cout << torn << " of " << kills << " kills tore a tile\n";
  EXPECT_GE(torn, least_torn);
}

}  // namespace
}  // namespace paramd::test
