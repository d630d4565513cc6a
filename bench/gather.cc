// Times one large gather from a real daemon, alternating with the plainest way to move the same
// bytes. grpc is compared with one TCP connection, and shm with one pinned copy.
#include <fcntl.h>
#include <netinet/in.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <numeric>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "bench/harness.h"
#include "client/job.h"
#include "core/text.h"

namespace paramd::bench {
namespace {

constexpr int kRounds = 9;

struct Options {
  std::string transport = "grpc";
  std::string device = "cpu";
  std::size_t mebibytes = 512;
};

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
  // The address is the last word of the daemon's first line.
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

absl::StatusOr<nlohmann::json> Measure(const Options& options, const std::string& address) {
  const std::size_t bytes = options.mebibytes * kMiB;
  ASSIGN_OR_RETURN(const auto device, OpenDevice(options.device));
  ASSIGN_OR_RETURN(const Buffer from, device->AllocateStaging(bytes));
  ASSIGN_OR_RETURN(const Buffer to, device->Allocate(bytes));
  ASSIGN_OR_RETURN(const Buffer check, device->AllocateStaging(bytes));
  std::iota(from.view.KernelArgument<int>(), from.view.KernelArgument<int>() + (bytes / 4), 0);
  v1::JobSpec spec;
  spec.add_tensors()->set_name("large");
  spec.mutable_tensors(0)->add_shape(static_cast<std::int64_t>(bytes / sizeof(float)));
  spec.mutable_tensors(0)->set_dtype(v1::F32);
  ASSIGN_OR_RETURN(
      const auto job,
      client::Job::Attach(
          {.address = address, .name = "gather", .transport = options.transport, .device = device},
          spec, {.tensors = {{.memory = from}}}));
  ASSIGN_OR_RETURN(const auto sockets, ConnectedSockets());
  const std::unique_ptr<Stream> stream = device->NewStream();

  const auto gather = [&] { return job->Read({{.memory = to}}); };
  const auto plain = [&] {
    if (options.transport == "shm") return CopyNow(*stream, to.view, from.view);
    const std::jthread sender(
        [&] { MoveAll(write, sockets[0], from.view.HostBytes()).IgnoreError(); });
    return MoveAll(read, sockets[1], to.view.HostBytes());
  };
  // Also checks that `transfer` really copied `from` to `to`.
  const auto gbps = [&](absl::FunctionRef<absl::Status()> transfer) -> absl::StatusOr<double> {
    std::ranges::fill(check.view.HostBytes(), std::byte{0});
    RETURN_IF_ERROR(CopyNow(*stream, to.view, check.view));
    ASSIGN_OR_RETURN(const double seconds, SecondsOf(transfer));
    RETURN_IF_ERROR(CopyNow(*stream, check.view, to.view));
    if (std::memcmp(from.view.HostBytes().data(), check.view.HostBytes().data(), bytes) != 0) {
      return DataLoss("the bytes differ");
    }
    return bytes / seconds / 1e9;
  };

  nlohmann::json report;
  for (int round = 0; round <= kRounds; ++round) {
    ASSIGN_OR_RETURN(const double plain_gbps, gbps(plain));
    ASSIGN_OR_RETURN(const double gather_gbps, gbps(gather));
    if (round == 0) continue;  // The first round only warms up.
    report["plain_gbps"].push_back(plain_gbps);
    report["gather_gbps"].push_back(gather_gbps);
  }
  return report;
}

absl::StatusOr<nlohmann::json> Run(const Options& options) {
  if (options.transport == "grpc" && options.device != "cpu") {
    return InvalidArgument("plain TCP cannot reach a GPU's memory");
  }
  std::error_code unused;
  const std::filesystem::path data_dir =
      std::filesystem::temp_directory_path(unused) / ("paramd-gather-" + RandomHex());
  ASSIGN_OR_RETURN(const Shard shard, StartShard(data_dir));
  const absl::Cleanup stop = [&] {
    kill(shard.pid, SIGKILL);
    waitpid(shard.pid, nullptr, 0);
    std::filesystem::remove_all(data_dir, unused);
  };
  return Measure(options, shard.address);
}

}  // namespace
}  // namespace paramd::bench

// NOLINTNEXTLINE(bugprone-exception-escape): CLI11 throws elsewhere only for a misdescribed flag.
int main(int argc, char** argv) {
  paramd::bench::Options options;
  CLI::App app("Times a large gather beside a plain transfer, and prints JSON.");
  app.add_option("--transport", options.transport)->check(CLI::IsMember({"grpc", "shm"}));
  app.add_option("--device", options.device, "The trainer's");
  app.add_option("--mebibytes", options.mebibytes)->check(CLI::Range(1, 4096));
  CLI11_PARSE(app, argc, argv);
  return paramd::bench::Print(Run(options));
}
