// One large gather over grpc from a real daemon, beside the same bytes over one plain TCP
// connection. Both move a whole buffer into another on loopback, in alternating rounds.
#include <fcntl.h>
#include <netinet/in.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <numeric>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "client/job.h"
#include "core/mapping.h"
#include "core/text.h"

namespace paramd {
namespace {

constexpr std::size_t kBytes = 512 * kMiB;
constexpr int kRounds = 9;

struct Shard {
  pid_t pid = 0;
  std::string address;
};

absl::StatusOr<Shard> StartShard(const std::string& data_dir) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return ErrnoError("pipe");
  const UniqueFd output(ends[0]);
  std::error_code unused;
  const std::string program =
      std::filesystem::read_symlink("/proc/self/exe", unused).replace_filename("paramd");
  std::array<const char*, 6> argv = {program.c_str(), "--listen", "127.0.0.1:0", "--data-dir",
                                     data_dir.c_str()};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  Shard shard;
  errno =
      posix_spawn(&shard.pid, argv[0], &actions, nullptr, const_cast<char**>(argv.data()), environ);
  if (errno != 0) return ErrnoError("cannot start " + program);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  // The address is the last word of its first line.
  for (char c = 0; read(output.get(), &c, 1) == 1 && c != '\n';) {
    shard.address = c == ' ' ? "" : shard.address + c;
  }
  return shard;
}

absl::StatusOr<std::array<UniqueFd, 2>> ConnectedSockets() {
  const UniqueFd listener(socket(AF_INET, SOCK_STREAM, 0));
  UniqueFd sender(socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in where{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* address = reinterpret_cast<sockaddr*>(&where);
  socklen_t length = sizeof(where);
  if (bind(listener.get(), address, length) != 0 || listen(listener.get(), 1) != 0 ||
      getsockname(listener.get(), address, &length) != 0 ||
      connect(sender.get(), address, length) != 0) {
    return ErrnoError("cannot connect on loopback");
  }
  return std::array{std::move(sender), UniqueFd(accept(listener.get(), nullptr, nullptr))};
}

// Calls read or write until all the bytes have moved.
template <typename Move>
absl::Status MoveAll(Move move, const UniqueFd& fd, std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t moved = move(fd.get(), bytes.data(), bytes.size());
    if (moved <= 0) return ErrnoError("the TCP transfer failed");
    bytes = bytes.subspan(moved);
  }
  return absl::OkStatus();
}

// Times `transfer`, and checks that it really copied `from` to `to`.
template <typename Transfer>
absl::StatusOr<double> Gigabytes(const Buffer& from, const Buffer& to, const Transfer& transfer) {
  std::ranges::fill(to.view.HostBytes(), std::byte{0});
  const auto start = std::chrono::steady_clock::now();
  RETURN_IF_ERROR(transfer());
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  if (std::memcmp(from.view.HostBytes().data(), to.view.HostBytes().data(), kBytes) != 0) {
    return DataLoss("the bytes differ");
  }
  return kBytes / seconds.count() / 1e9;
}

absl::Status Measure(const std::string& address) {
  ASSIGN_OR_RETURN(const Buffer from, MapPrivate(kBytes));
  ASSIGN_OR_RETURN(const Buffer to, MapPrivate(kBytes));
  std::iota(from.view.KernelArgument<int>(), from.view.KernelArgument<int>() + (kBytes / 4), 0);
  v1::JobSpec spec;
  spec.add_tensors()->set_name("large");
  spec.mutable_tensors(0)->add_shape(kBytes / sizeof(float));
  spec.mutable_tensors(0)->set_dtype(v1::F32);
  ASSIGN_OR_RETURN(const auto job,
                   client::Job::Attach({.address = address, .name = "gather", .transport = "grpc"},
                                       spec, {.tensors = {{.memory = from}}}));
  ASSIGN_OR_RETURN(const auto sockets, ConnectedSockets());
  const auto over_grpc = [&] { return job->Read({{.memory = to}}); };
  const auto over_tcp = [&] {
    const std::jthread sender(
        [&] { MoveAll(write, sockets[0], from.view.HostBytes()).IgnoreError(); });
    return MoveAll(read, sockets[1], to.view.HostBytes());
  };

  std::vector<double> tcp;
  std::vector<double> grpc;
  for (int round = 0; round <= kRounds; ++round) {
    ASSIGN_OR_RETURN(tcp.emplace_back(), Gigabytes(from, to, over_tcp));
    ASSIGN_OR_RETURN(grpc.emplace_back(), Gigabytes(from, to, over_grpc));
  }
  // The first round only warms up.
  std::cout << R"({"tcp_gbps": [)" << absl::StrJoin(tcp.begin() + 1, tcp.end(), ", ")
            << R"(], "grpc_gbps": [)" << absl::StrJoin(grpc.begin() + 1, grpc.end(), ", ")
            << "]}\n";
  return absl::OkStatus();
}

absl::Status Run() {
  std::error_code unused;
  const std::filesystem::path data_dir =
      std::filesystem::temp_directory_path(unused) / ("paramd-gather-" + RandomHex());
  ASSIGN_OR_RETURN(const Shard shard, StartShard(data_dir));
  const absl::Cleanup stop = [&] {
    kill(shard.pid, SIGKILL);
    waitpid(shard.pid, nullptr, 0);
    std::filesystem::remove_all(data_dir, unused);
  };
  return Measure(shard.address);
}

}  // namespace
}  // namespace paramd

int main() {
  const absl::Status status = paramd::Run();
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
