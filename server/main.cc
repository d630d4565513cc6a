// paramd: one shard server.
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <thread>

#include "core/status.h"
#include "server/flags.h"
#include "server/log.h"
#include "transport/grpc/channel.h"

namespace {

using paramd::server::Daemon;
using paramd::server::DaemonOptions;
using paramd::server::Flags;

int Fail(const absl::Status& why) {
  paramd::server::LogFatal(std::string(why.message()));
  return 1;
}

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  return signals;
}

void SignalWhenStdinEnds() {
  for (char byte = 0; read(STDIN_FILENO, &byte, 1) > 0;) {
  }
  kill(getpid(), SIGTERM);
}

absl::StatusOr<std::unique_ptr<Daemon>> Start(const Flags& flags) {
  DaemonOptions options = flags.daemon;
  ASSIGN_OR_RETURN(const paramd::DeviceId device, paramd::DeviceId::Parse(flags.device));
  if (!device.is_host()) {
    // Loading a kernel at its first launch could find the GPU filled by a trainer.
    setenv("CUDA_MODULE_LOADING", "EAGER", /*overwrite=*/0);
    // The state is lost with the GPU. Ending here makes the cluster go back to its snapshots.
    const auto exit = [](const absl::Status& why) { _exit(Fail(why)); };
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

int Serve(const Flags& flags) {
  RaiseDescriptorLimit();
  // Before any thread starts, so that all inherit it.
  const sigset_t stop_signals = StopSignals();
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  for (const int signal : {SIGPIPE, SIGXFSZ}) static_cast<void>(std::signal(signal, SIG_IGN));
  paramd::transport::AdoptGrpc();
  if (flags.log_format == "json") paramd::server::LogAsJson(flags.daemon.shard_index);

  const absl::StatusOr<std::unique_ptr<Daemon>> daemon = Start(flags);
  if (!daemon.ok()) return Fail(daemon.status());
  std::cout << "paramd listening on " << (*daemon)->address() << '\n' << std::flush;

  if (flags.exit_with_stdin) std::thread(SignalWhenStdinEnds).detach();
  std::thread stopper([&] {
    int signal = 0;
    sigwait(&stop_signals, &signal);
    (*daemon)->Stop();
  });
  const absl::Status status = (*daemon)->Run();
  kill(getpid(), SIGTERM);  // Releases the stopper, if nothing else has.
  stopper.join();
  return status.ok() ? 0 : Fail(status);
}

}  // namespace

int main(int argc, char** argv) {
  const absl::StatusOr<std::optional<Flags>> flags = paramd::server::ParseFlags(argc, argv);
  if (!flags.ok()) return Fail(flags.status());
  return flags->has_value() ? Serve(**flags) : 0;
}
