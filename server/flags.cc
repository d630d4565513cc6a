#include "server/flags.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdlib>
#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "core/size_option.h"
#include "core/status.h"

namespace paramd::server {
namespace {

using transport::kKindNames;

CLI::Option* AddPath(CLI::App& app, const std::string& name, const char* type,
                     std::filesystem::path& path, const std::string& description) {
  return app
      .add_option_function<std::string>(
          name, [&path](const std::string& given) { path = given; }, description)
      ->type_name(type);
}

// `Target` is Seconds, or an optional one.
template <typename Target>
void AddSeconds(CLI::App& app, const std::string& name, Target& seconds, double least,
                const std::string& description) {
  const auto set = [&seconds, name, least](double value) {
    if (!(value >= least)) {
      throw CLI::ValidationError(absl::StrCat(name, " must be ", least, " or more"));
    }
    seconds = Seconds(value);
  };
  CLI::Option* option = app.add_option_function<double>(name, set, description);
  option->type_name("SECONDS");
  if (const std::optional<Seconds> usual = seconds)
    option->default_str(absl::StrCat(usual->count()));
}

void DescribeFaultFlags(CLI::App& app, DaemonOptions& options) {
  Policy& policy = options.settings.policy;
  AddSeconds(app, "--snapshot-every-seconds", policy.snapshot_every, 0,
             "Between automatic snapshots of a job that has changed; 0 means never (default: 30 to "
             "900, by what they cost)");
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
  AddSeconds(app, "--grace-seconds", options.settings.grace_period, 0,
             "How long a supervisor lets a stop take; snapshots that need over half are warned of");
  AddSeconds(app, "--trainer-timeout", options.settings.trainer_timeout, 0.1,
             "A trainer that is silent for so long counts as dead");
  AddSeconds(app, "--slot-timeout", policy.slot_timeout, 0,
             "So does one whose open slot makes no progress; 0 means never");
  app.add_option("--max-connections", options.max_connections, "Streams and calls served at once")
      ->check(CLI::Range(1, 1'000'000).description(""))
      ->capture_default_str();
}

void DescribeSecurityFlags(CLI::App& app, SecurityOptions& security) {
  // An empty path is refused, so that an unset shell variable cannot turn a protection off.
  const auto add_file = [&](const char* name, std::filesystem::path& path,
                            const char* description) {
    AddPath(app, name, "FILE", path, description)->check([](const std::string& given) {
      return given.empty() ? "it is empty" : "";
    });
  };
  add_file("--tls-cert", security.tls.certificate, "This daemon's certificate chain, in PEM");
  add_file("--tls-key", security.tls.key, "Its private key");
  add_file("--tls-ca", security.tls.ca, "The authorities that sign shards and clients");
  app.add_flag("--mutual-tls", security.mutual_tls, "Callers need a certificate too");
  add_file("--token-file", security.token_file,
           "Callers need one of these tokens, one on each line; the first is this daemon's own");
  add_file("--read-only-token-file", security.read_only_token_file, "Tokens that may only read");
  app.add_flag("--insecure", security.insecure, "Without those, admit other users and machines");
}

void DescribeMonitoringFlags(CLI::App& app, Flags& flags) {
  app.add_option("--health-listen", flags.daemon.health_listen,
                 "Where to serve gRPC health without credentials, for probes")
      ->type_name("HOST:PORT");
  app.add_option("--metrics-listen", flags.daemon.metrics_listen,
                 "Where to serve /metrics over HTTP, without credentials")
      ->type_name("HOST:PORT");
  app.add_option("--log-format", flags.log_format, "Of the lines on standard error")
      ->check(CLI::IsMember({"text", "json"}))
      ->capture_default_str();
}

void DescribeFlags(CLI::App& app, Flags& flags) {
  DaemonOptions& options = flags.daemon;
  app.set_version_flag("--version", "paramd " PARAMD_VERSION);
  app.add_option("--listen", options.listen, "Where to serve; port 0 picks a free one")
      ->type_name("HOST:PORT")
      ->capture_default_str();
  AddPath(app, "--data-dir", "DIR", options.data_dir, "This daemon's own directory")->required();
  app.add_option("--shards", options.settings.shards, "How many shards, until a resize")
      ->capture_default_str();
  CLI::Option* index =
      app.add_option("--shard-index", options.shard_index, "Which one this is; 0 also coordinates")
          ->capture_default_str();
  // Without an index, the daemon would begin a cluster of its own.
  app.add_option("--coordinator", options.coordinator, "Shard 0's address, for the other shards")
      ->type_name("HOST:PORT")
      ->needs(index);
  app.add_option("--advertise", options.advertise,
                 "Where trainers reach this shard, if not where it listens")
      ->type_name("HOST:PORT");
  AddPath(app, "--snapshot-dir", "DIR", options.snapshot_dir,
          "A directory or s3://BUCKET/PREFIX (default: snapshots/ in shard 0's data directory; "
          "other shards use shard 0's, through it if need be)");
  app.add_option("--device", flags.device, "Where the state lives and is updated")
      ->type_name("cpu|cuda:N")
      ->capture_default_str();
  AddSize(app, "--memory-limit", options.memory_limit_bytes,
          "The most host memory that jobs may reserve, such as 16GiB (default: 90% of it)");
  AddSize(app, "--gpu-memory-limit", options.gpu_memory_limit_bytes,
          "The same for the GPU; the rest is offloaded (default: 90% of what is free)");
  AddSize(app, "--relay-memory", options.relay_memory_bytes,
          "The most that relays may take of either; 0 means no relays (default: what jobs leave)");
  app.add_option_function<int>(
         "--threads", [&](int threads) { options.threads = threads; },
         "For the CPU's kernels (default: one for each core)")
      ->check(CLI::Range(1, 4096).description(""));
  app.add_option_function<std::vector<std::string>>(
         "--transports",
         [&](const std::vector<std::string>& names) {
           options.transports.clear();
           for (const std::string& name : names) {
             options.transports.insert(transport::ParseKind(name).value());
           }
         },
         "Those offered to trainers; grpc always is (default: all but nccl)")
      ->delimiter(',')
      ->check(CLI::IsMember(std::vector<std::string>(kKindNames.begin(), kKindNames.end())));
  AddPath(app, "--shm-socket-dir", "DIR", options.shm_socket_dir,
          "Shared with trainers in other containers, so that they can use shm");
  app.add_option("--node", options.node,
                 "What fails together; standbys go to other nodes (default: this host)")
      ->type_name("NAME");
  app.add_flag("--keeper", flags.is_keeper,
               "Only hold the memory of the daemon that uses --data-dir, as a sidecar does");
  AddSeconds(app, "--keep-memory-seconds", flags.keep_memory, 0,
             "How long a dead daemon's memory waits for its successor");
  DescribeFaultFlags(app, options);
  DescribeSecurityFlags(app, options.security);
  DescribeMonitoringFlags(app, flags);
  app.add_flag("--exit-with-stdin", flags.exit_with_stdin,
               "Stop as on SIGTERM when standard input ends, so as not to outlive a parent");
}

// --some-flag is also PARAMD_SOME_FLAG.
void DescribeVariables(CLI::App& app) {
  for (CLI::Option* option : app.get_options()) {
    if (option == app.get_help_ptr() || option == app.get_version_ptr()) continue;
    option->envname("PARAMD_" + absl::AsciiStrToUpper(
                                    absl::StrReplaceAll(option->get_single_name(), {{"-", "_"}})));
  }
}

// Names the environment variable that a bad value came from, since CLI11 always blames the flag.
std::string Explain(const CLI::App& app, const std::string& error, std::span<char*> words) {
  for (const CLI::Option* option : app.get_options()) {
    const std::string flag = option->get_name();
    const bool is_blamed =
        absl::StrContains(error, flag + ":") || absl::StrContains(error, flag + " ");
    const bool is_given = std::ranges::any_of(words, [&](const std::string& word) {
      return word == flag || word.starts_with(flag + "=");
    });
    if (is_blamed && !is_given && option->count() > 0) {
      return absl::StrCat(error, " (from ", option->get_envname(), ")");
    }
  }
  return error;
}

}  // namespace

absl::StatusOr<std::optional<Flags>> ParseFlags(int argc, char** argv) {
  CLI::App app("One shard of a paramd cluster. Alone, it is a whole cluster.", "paramd");
  Flags flags;
  DescribeFlags(app, flags);
  DescribeVariables(app);
  // It has no variable, which could keep a daemon from starting without a word.
  app.add_flag("--check-flags", flags.only_checks, "Only check the other flags, and exit");
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    return InvalidArgument(Explain(app, error.what(), {argv, argv + argc}));
  }
  return flags;
}

}  // namespace paramd::server
