// paramctl's command line.
#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <string>

#include "CLI/CLI.hpp"
#include "cli/commands.h"
#include "cli/locate.h"
#include "cli/options.h"
#include "cli/terminal.h"
#include "cli/top.h"
#include "cli/usage.h"
#include "core/limits.h"
#include "core/size_option.h"
#include "transport/grpc/channel.h"

namespace paramd::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kUsageError = 2;

// Declares the commands, and collects the one that is chosen with its arguments.
class Parser {
 public:
  Parser() {
    app_.set_version_flag("--version", "paramctl " PARAMD_VERSION, "Print the version and exit");
    app_.require_subcommand(0, 1);
    app_.get_formatter()->label("SUBCOMMAND", "COMMAND");
    app_.get_formatter()->label("Positionals", "Arguments");
    AddGlobalOptions(app_);
    AddStatusCommand();
    AddTopCommand();
    AddJobCommands();
    AddSnapshotCommands();
    AddExportCommand();
    AddResizeCommand();
    AddPlanCommand();
    AddCredentialsCommand();
  }

  // Returns the exit status.
  int Run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::Success& request) {
      return app_.exit(request);
    } catch (const CLI::ParseError& error) {
      return UsageError(error.what());
    }
    if (command_ == nullptr) return UsageError("a command is required");

    CatchInterrupts();
    transport::AdoptGrpc();
    const absl::StatusOr<std::string> output = RunLocated(command_, arguments_);
    if (!output.ok()) {
      Tell(std::string(output.status().message()));
      RaiseCaughtSignal();
      return kFailure;
    }
    if (std::cout << *output << std::flush) return 0;
    Tell("cannot write to standard output");
    return kFailure;
  }

 private:
  static Arguments Defaults() {
    const char* address = std::getenv("PARAMD_ADDRESS");
    return {.address = address != nullptr ? address : "",
            .patience = {.interrupt = CheckInterrupt, .notice = Tell}};
  }

  int UsageError(const std::string& message) const {
    Tell(ExplainUsage(app_, message));
    return kUsageError;
  }

  // Each subcommand gets its own copy of these options, so that they work anywhere on the line and
  // show in every --help.
  void AddGlobalOptions(CLI::App& app) {
    app.add_option("--address", arguments_.address,
                   "Shard 0 (default: $PARAMD_ADDRESS, else your local runs and 127.0.0.1:7070)")
        ->type_name("HOST:PORT")
        ->check([](const std::string& address) { return address.empty() ? "it is empty" : ""; });
    app.add_option_function<std::string>(
           "--credentials", [this](const std::string& path) { arguments_.credentials = path; },
           "Has ca.crt, token, and for mutual TLS tls.crt and tls.key (default: "
           "$PARAMD_CREDENTIALS)")
        ->type_name("DIR");
    app.add_flag("--json", arguments_.json, "Print one JSON document");
    app.add_option_function<double>(
           "--timeout", [this](double seconds) { SetTimeout(seconds); },
           "The longest wait (default: 10 to connect, then 1800)")
        ->type_name("SECONDS");
  }

  void SetTimeout(double seconds) {
    if (!(seconds >= 0.001 && seconds <= 1e7)) {
      throw CLI::ValidationError("--timeout must be from 0.001 to 10000000 seconds");
    }
    client::Patience& patience = arguments_.patience;
    patience.timeout =
        std::chrono::round<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
    patience.connect_timeout = std::min(patience.connect_timeout, patience.timeout);
  }

  CLI::App& AddGroup(CLI::App& parent, const std::string& name, const std::string& summary) {
    CLI::App& app = *parent.add_subcommand(name, summary)->group("Commands");
    AddGlobalOptions(app);
    return app;
  }

  CLI::App& AddCommand(CLI::App& parent, const std::string& name, const std::string& summary,
                       Command command) {
    return *AddGroup(parent, name, summary).callback([this, command] { command_ = command; });
  }

  CLI::App& AddJobCommand(CLI::App& parent, const std::string& name, const std::string& summary,
                          Command command) {
    CLI::App& app = AddCommand(parent, name, summary, command);
    app.add_option("JOB", arguments_.job, "The name of the job, or of its run")
        ->required()
        ->type_name("")
        ->each([this](const std::string&) { arguments_.needs_job = true; });
    return app;
  }

  // For a command that can lose data, and so must not guess which cluster is meant.
  CLI::App& AddDestructiveCommand(CLI::App& parent, const std::string& name,
                                  const std::string& summary, Command command) {
    return *AddJobCommand(parent, name, summary, command).preparse_callback([this](std::size_t) {
      arguments_.certainty = client::Certainty::kCertain;
    });
  }

  // An empty name, as from an unset shell variable, must not fall back to the default.
  CLI::Option& AddSnapshotName(CLI::App& app, const std::string& description) {
    return *app.add_option("NAME", arguments_.snapshot, description)
                ->type_name("")
                ->check([](const std::string& name) { return name.empty() ? "it is empty" : ""; });
  }

  void AddStatusCommand() {
    CLI::App& app =
        AddCommand(app_, "status", "Show the shards, the jobs and their trainers", ShowStatus);
    app.add_flag("--wait", arguments_.wait,
                 "First wait until all shards are up and all jobs loaded");
    app.add_flag("--watch", arguments_.watch, "Show it anew each second, until Ctrl-C");
  }

  void AddTopCommand() {
    CLI::App& app = AddCommand(app_, "top", "Watch training live, with curves", ShowTop);
    app.add_option("JOB", arguments_.job, "The job or run to show first (default: one in training)")
        ->type_name("");
    app.footer("The arrow keys switch jobs, + and - zoom the curves, and q quits.");
  }

  void AddJobCommands() {
    CLI::App& job = AddGroup(app_, "job", "List, inspect, fork and delete jobs");
    AddCommand(job, "list", "List the jobs", ListJobs);
    AddJobCommand(job, "history", "Show a job's latest steps", ShowHistory);
    CLI::App& fork = AddJobCommand(job, "fork", "Make a new job from a job's state", ForkJob);
    fork.add_option("NEW", arguments_.fork, "The new job's name")->required()->type_name("");
    fork.add_option("--snapshot", arguments_.snapshot, "Begin there (default: the latest step)")
        ->type_name("NAME")
        ->check([](const std::string& name) { return name.empty() ? "it is empty" : ""; });
    fork.footer("Training goes on meanwhile. The new job takes no memory until it is used.");
    AddDestructiveCommand(job, "delete", "Delete a job and all its snapshots", DeleteJob)
        .footer("This cannot be undone. It is refused while trainers are attached.");
  }

  void AddSnapshotCommands() {
    CLI::App& snapshot = AddGroup(app_, "snapshot", "Save, check and restore a job's state");

    CLI::App& create =
        AddJobCommand(snapshot, "create", "Save weights and optimizer state", CreateSnapshot);
    AddSnapshotName(create, "The snapshot's name (default: step-<finished steps>)");
    create.add_flag("--background", arguments_.background,
                    "Return before it is durable; a failure shows in status");
    create.add_flag("--weights-only", arguments_.weights_only,
                    "Leave out the optimizer state; it does not become the head");
    create
        .add_option("--keep", arguments_.keep,
                    "Name it NAME-<time>, and keep only the newest N such")
        ->check(CLI::Range(1U, 1'000'000U).description(""))
        ->type_name("N")
        ->each([this](const std::string&) { arguments_.certainty = client::Certainty::kCertain; })
        ->needs("NAME")
        ->excludes("--background");
    create.footer(
        "The snapshot is cut between two steps, and written while training goes on. It becomes\n"
        "the job's head: the state that the job returns to when a shard is lost.");

    AddJobCommand(snapshot, "list", "List a job's snapshots, oldest first", ListSnapshots);

    CLI::App& verify =
        AddJobCommand(snapshot, "verify", "Check every byte of a snapshot", VerifySnapshot);
    AddSnapshotName(verify, "The snapshot (default: the job's head)");

    CLI::App& restore =
        AddDestructiveCommand(snapshot, "restore", "Return a job to a snapshot", RestoreSnapshot);
    AddSnapshotName(restore, "The snapshot (default: the job's head)");
    restore.add_flag("--weights-only", arguments_.weights_only,
                     "Keep the optimizer state and the step count");
    restore.footer(
        "Steps that are in no snapshot are lost. All files are verified first, so a damaged\n"
        "snapshot changes nothing.");

    CLI::App& copy =
        AddJobCommand(snapshot, "copy", "Make a portable copy of a snapshot", CopySnapshot);
    AddSnapshotName(copy, "The snapshot").required();
    copy.add_option("DIR", arguments_.directory, "A new folder, or s3://BUCKET/PREFIX")
        ->required()
        ->type_name("");
    copy.add_option("--snapshot-dir", arguments_.snapshot_dir,
                    "Read it from this snapshot or data directory, without a cluster")
        ->type_name("DIR");
    copy.footer("This process reads the snapshot directory itself, so it must have the right to.");

    CLI::App& remove =
        AddDestructiveCommand(snapshot, "delete", "Delete a snapshot", DeleteSnapshot);
    AddSnapshotName(remove, "The snapshot; it cannot be the job's head").required();
  }

  void AddExportCommand() {
    CLI::App& app =
        AddJobCommand(app_, "export", "Write a model that Transformers loads", ExportJob);
    app.add_option("DIR", arguments_.directory, "The folder to write, on this machine")
        ->required()
        ->type_name("");
    AddDType(app, arguments_.export_options.dtype);
    AddSize(app, "--max-file-size", arguments_.export_options.max_file_bytes,
            "Split above this, such as 500MB or 2GiB (default: 5GB)")
        ->check([](const std::string& bytes) { return bytes == "0" ? "it must not be 0" : ""; });
    const auto add = [&](const char* option, std::string& value, const char* type,
                         const char* text) {
      app.add_option(option, value, text)->type_name(type)->check([](const std::string& given) {
        return given.empty() ? "it is empty" : "";
      });
    };
    add("--snapshot", arguments_.snapshot, "NAME", "Export this snapshot, not the live job");
    add("--snapshot-dir", arguments_.snapshot_dir, "DIR",
        "Read the head or --snapshot from this snapshot or data directory, without a cluster");
    add("--tokenizer", arguments_.tokenizer_dir, "DIR", "Write this tokenizer, not the job's");
    app.add_flag_callback(
        "--raw", [this] { arguments_.export_options.form = client::ExportForm::kRaw; },
        "Write the whole state dict, even of a wrapped or a PEFT model");
    app.footer(
        "JOB may also be the path, with a slash, of a checkpoint or a portable snapshot. Steps "
        "wait\n"
        "only while the live job is exported. An earlier export in DIR is replaced once the new "
        "one\n"
        "is complete; other files stay.");
  }

  void AddResizeCommand() {
    CLI::App& app = AddCommand(app_, "resize", "Move all jobs to another number of shards", Resize);
    app.add_option("N", arguments_.shards, "How many shards")
        ->required()
        ->check(CLI::Range(1U, kMaxShards).description(""))
        ->type_name("");
    app.footer(
        "Start the daemons of shards 0 to N - 1 first; those past N idle as spares. No finished\n"
        "step is lost, and trainers rejoin by themselves.");
  }

  void AddPlanCommand() {
    CLI::App& app = AddCommand(app_, "plan", "Work out a model's memory and step time", ShowPlan);
    AddPlanOptions(app, arguments_.directory, arguments_.plan_options);
    app.footer(
        "It reads only the files' headers, and needs no cluster. A shard without a GPU keeps\n"
        "both columns in host memory.");
  }

  void AddCredentialsCommand() {
    CLI::App& app =
        AddCommand(app_, "credentials", "Make certificates and a token", MakeCredentials);
    app.add_option("DIR", arguments_.directory, "The folder to write, for this user alone")
        ->required()
        ->type_name("")
        ->check([](const std::string& path) { return path.empty() ? "it is empty" : ""; });
    app.add_option("HOST", arguments_.hosts, "The shards' names or addresses, besides loopback")
        ->type_name("");
    app.footer(
        "It writes ca.crt, tls.crt, tls.key and token, for daemons and clients alike, and needs\n"
        "no cluster. Credentials that are already in DIR are never replaced.");
  }

  CLI::App app_{"Inspects and manages a paramd cluster.", "paramctl"};
  Arguments arguments_ = Defaults();
  Command command_ = nullptr;
};

}  // namespace
}  // namespace paramd::cli

int main(int argc, char** argv) {
  try {
    return paramd::cli::Parser().Run(argc, argv);
  } catch (const std::exception& error) {
    paramd::cli::Tell(error.what());
    return paramd::cli::kFailure;
  }
}
