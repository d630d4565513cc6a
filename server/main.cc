// paramd: one shard server.
#include <grpc/support/log.h>
#include <sys/resource.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <thread>

#include "core/text.h"
#include "server/daemon.h"

namespace {

using paramd::server::Daemon;
using paramd::server::DaemonOptions;
using paramd::server::Seconds;
using paramd::transport::kKindNames;

struct Flags {
  DaemonOptions daemon;
  std::string device = "cpu";
  bool exit_with_stdin = false;
};

void AddSize(CLI::App& app, const std::string& name, std::optional<std::uint64_t>& size,
             const std::string& description) {
  app.add_option_function<std::uint64_t>(
         name, [&size](std::uint64_t bytes) { size = bytes; }, description)
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->type_name("SIZE");
}

void AddSeconds(CLI::App& app, const std::string& name, Seconds& seconds, double least,
                const std::string& description) {
  const auto set = [&seconds, name, least](double value) {
    if (!(value >= least)) {
      throw CLI::ValidationError(absl::StrCat(name, " must be ", least, " or more"));
    }
    seconds = Seconds(value);
  };
  app.add_option_function<double>(name, set, description)
      ->type_name("SECONDS")
      ->default_str(absl::StrCat(seconds.count()));
}

void DescribeFaultFlags(CLI::App& app, DaemonOptions& options) {
  paramd::server::Policy& policy = options.settings.policy;
  AddSeconds(app, "--snapshot-every-seconds", policy.snapshot_every, 0,
             "Between automatic snapshots of a job that has changed; 0 means never");
  app.add_option("--snapshot-every-steps", policy.snapshot_every_steps, "The same in steps")
      ->check(CLI::Range(0, 1'000'000'000).description(""))
      ->capture_default_str();
  app.add_option("--keep-snapshots", policy.keep_snapshots, "How many automatic ones a job keeps")
      ->check(CLI::Range(1, 1'000'000).description(""))
      ->capture_default_str();
  AddSize(app, "--snapshot-memory", options.snapshot_memory_bytes,
          "What snapshots may copy so that steps go on (default: 1/8 of --memory-limit)");
  AddSeconds(app, "--disk-timeout", options.settings.disk_timeout, 0.1,
             "A snapshot fails if 256 MiB of it, or its manifest, takes longer");
  AddSeconds(app, "--trainer-timeout", options.settings.trainer_timeout, 0.1,
             "A trainer that is silent for so long counts as dead");
  AddSeconds(app, "--slot-timeout", policy.slot_timeout, 0,
             "So does one whose open slot makes no progress; 0 means never");
  app.add_option("--max-connections", options.max_connections, "Streams and calls served at once")
      ->check(CLI::Range(1, 1'000'000).description(""))
      ->capture_default_str();
}

void DescribeFlags(CLI::App& app, Flags& flags) {
  DaemonOptions& options = flags.daemon;
  app.set_version_flag("--version", "paramd " PARAMD_VERSION);
  app.add_option("--listen", options.listen, "Where to serve; port 0 picks a free one")
      ->type_name("HOST:PORT")
      ->capture_default_str();
  app.add_option_function<std::string>(
         "--data-dir", [&](const std::string& path) { options.data_dir = path; },
         "This daemon's own directory")
      ->type_name("DIR")
      ->required();
  app.add_option("--shards", options.settings.shards, "How many shards, until a resize")
      ->capture_default_str();
  app.add_option("--shard-index", options.shard_index, "Which one this is; 0 also coordinates")
      ->capture_default_str();
  app.add_option("--coordinator", options.coordinator, "Shard 0's address, for the other shards")
      ->type_name("HOST:PORT");
  app.add_option("--advertise", options.advertise,
                 "Where trainers reach this shard, if not where it listens")
      ->type_name("HOST:PORT");
  app.add_option_function<std::string>(
         "--snapshot-dir", [&](const std::string& path) { options.snapshot_dir = path; },
         "Shared by all shards (default: snapshots/ in shard 0's data directory)")
      ->type_name("DIR");
  app.add_option("--device", flags.device, "Where the state lives and is updated")
      ->type_name("cpu|cuda:N")
      ->capture_default_str();
  AddSize(app, "--memory-limit", options.memory_limit_bytes,
          "The most host memory that jobs may reserve, such as 16GiB (default: 90% of it)");
  AddSize(app, "--gpu-memory-limit", options.gpu_memory_limit_bytes,
          "The same for the GPU; the rest is offloaded (default: 90% of what is free)");
  app.add_option_function<int>(
         "--threads", [&](int threads) { options.threads = threads; },
         "For the CPU's kernels (default: one for each core)")
      ->check(CLI::Range(1, 4096).description(""));
  app.add_option_function<std::vector<std::string>>(
         "--transports",
         [&](const std::vector<std::string>& names) {
           options.transports.clear();
           for (const std::string& name : names) {
             options.transports.insert(paramd::transport::ParseKind(name).value());
           }
         },
         "Those offered to trainers; grpc always is (default: all but nccl)")
      ->delimiter(',')
      ->check(CLI::IsMember(std::vector<std::string>(kKindNames.begin(), kKindNames.end())));
  DescribeFaultFlags(app, options);
  app.add_flag("--exit-with-stdin", flags.exit_with_stdin,
               "Stop as on SIGTERM when standard input ends, so as not to outlive a parent");
}

int Fail(const std::string& message) {
  std::cerr << "paramd: " << paramd::Printable(message) << '\n';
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
    const auto exit = [](const absl::Status& why) { _exit(Fail(std::string(why.message()))); };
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
  // gRPC's errors reach us as statuses; its own lines only repeat them, at great length.
  if (secure_getenv("GRPC_VERBOSITY") == nullptr) gpr_set_log_function([](gpr_log_func_args*) {});

  const absl::StatusOr<std::unique_ptr<Daemon>> daemon = Start(flags);
  if (!daemon.ok()) return Fail(std::string(daemon.status().message()));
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
  return status.ok() ? 0 : Fail(std::string(status.message()));
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): CLI11 throws elsewhere only for a misdescribed flag.
int main(int argc, char** argv) {
  CLI::App app("One shard of a paramd cluster. Alone, it is a whole cluster.", "paramd");
  Flags flags;
  DescribeFlags(app, flags);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return error.get_exit_code() == 0 ? app.exit(error) : Fail(error.what());
  }
  return Serve(flags);
}
