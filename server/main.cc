// paramd: one shard server.
#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <thread>

#include "core/headroom.h"
#include "core/limits.h"
#include "core/status.h"
#include "core/storage.h"
#include "server/flags.h"
#include "server/keeper/keeper_process.h"
#include "server/keeper/keeper_socket.h"
#include "server/log.h"
#include "server/signals.h"
#include "transport/grpc/channel.h"

namespace {

namespace server = paramd::server;

using paramd::server::Daemon;
using paramd::server::DaemonOptions;
using paramd::server::Flags;

int Fail(const absl::Status& why) {
  paramd::server::LogFatal(std::string(why.message()));
  return 1;
}

absl::StatusOr<std::unique_ptr<Daemon>> Start(const Flags& flags) {
  DaemonOptions options = flags.daemon;
  options.keeper_command = {"/proc/self/exe", "shard-keeper", "--keeper",
                            "--data-dir=" + options.data_dir.string(),
                            absl::StrCat("--keep-memory-seconds=", flags.keep_memory.count())};
  ASSIGN_OR_RETURN(const paramd::DeviceId device, paramd::DeviceId::Parse(flags.device));
  if (!device.is_host()) {
    // Loading a kernel at its first launch could find the GPU filled by a trainer.
    setenv("CUDA_MODULE_LOADING", "EAGER", /*overwrite=*/0);
    // A failed GPU's memory cannot be trusted, so no successor may find it.
    const auto exit =
        [socket = server::KeeperSocket::PathIn(options.data_dir)](const absl::Status& why) {
          const int status = Fail(why);
          unlink(socket.c_str());
          _exit(status);
        };
    ASSIGN_OR_RETURN(options.gpu, paramd::OpenGpu(device.index, exit));
  }
  return Daemon::Start(options);
}

// The usual soft limit of 1,024 descriptors would be reached long before --max-connections.
void RaiseDescriptorLimit() {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

// Each of malloc's arenas takes 64 MiB of address space, and by default there are 8 for each core.
void FitArenasToAddressSpace() {
  rlimit limit = {};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return;
  const rlim_t arenas = std::clamp<rlim_t>(limit.rlim_cur / (2 * paramd::kGiB), 1, 256);
  mallopt(M_ARENA_MAX, static_cast<int>(arenas));
}

// Returns the directories whose deletion makes a stop give up. Only shard 0 needs them, since the
// other shards exit once it is gone. Nobody can have deleted a directory in S3 to that end.
std::vector<std::filesystem::path> ClusterDirectories(const DaemonOptions& options) {
  if (options.shard_index > 0 || !paramd::StorageOf(options.snapshot_dir).is_file_system())
    return {};
  return {options.data_dir, options.snapshot_dir.empty() ? options.data_dir : options.snapshot_dir};
}

// Reports an uncaught exception during start-up, which means a lack of threads or memory. It
// bypasses the log, whose own thread may be the one that could not start.
[[noreturn]] void EndFailedStart() {
  try {
    if (const std::exception_ptr error = std::current_exception()) std::rethrow_exception(error);
  } catch (const std::exception& error) {
    std::cerr << "paramd: cannot start: " << error.what()
              << "; see ulimit -u and -v, and pids.max\n";
    _exit(1);
  }
  std::abort();
}

void PrepareProcess(const Flags& flags) {
  RaiseDescriptorLimit();
  FitArenasToAddressSpace();
  server::HoldSignals();
  paramd::transport::AdoptGrpc();
  if (flags.log_format == "json") server::LogAsJson(flags.daemon.shard_index);
  server::StartLog();
}

int CheckFlags(const Flags& flags) {
  absl::Status status = Daemon::Check(flags.daemon);
  status.Update(paramd::DeviceId::Parse(flags.device).status());
  return status.ok() ? 0 : Fail(status);
}

int Keep(const Flags& flags) {
  RaiseDescriptorLimit();
  server::HoldSignals();
  const absl::Status status = server::RunKeeper(flags.daemon.data_dir, flags.keep_memory);
  return status.ok() ? 0 : Fail(status);
}

int Serve(const Flags& flags) {
  const std::terminate_handler usual = std::set_terminate(EndFailedStart);
  PrepareProcess(flags);
  const absl::StatusOr<std::unique_ptr<Daemon>> daemon = Start(flags);
  if (!daemon.ok()) return Fail(daemon.status());
  server::WatchForStop(flags.exit_with_stdin, ClusterDirectories(flags.daemon));
  std::thread stopper([&] {
    server::AwaitStop();
    (*daemon)->Stop();
  });
  std::set_terminate(usual);
  paramd::WaitOutThreadShortages(
      [](const std::string& why) { server::Log({server::Severity::kError, why}); });
  server::FlushLog();
  std::cout << "paramd listening on " << (*daemon)->address() << '\n' << std::flush;

  const absl::Status status = (*daemon)->Run();
  server::FinishWith(status.ok() ? 0 : 1);
  stopper.join();
  return status.ok() ? 0 : Fail(status);
}

}  // namespace

int main(int argc, char** argv) {
  const absl::StatusOr<std::optional<Flags>> flags = paramd::server::ParseFlags(argc, argv);
  if (!flags.ok()) return Fail(flags.status());
  if (!flags->has_value()) return 0;
  if ((*flags)->only_checks) return CheckFlags(**flags);
  const int status = (*flags)->is_keeper ? Keep(**flags) : Serve(**flags);
  server::FlushLog();
  return status;
}
