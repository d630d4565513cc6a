#include "server/rpc/member.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <optional>

#include "absl/cleanup/cleanup.h"
#include "core/headroom.h"
#include "core/protocol.h"
#include "core/random.h"
#include "core/s3/address.h"
#include "core/status.h"
#include "core/storage.h"
#include "core/text.h"
#include "core/worker.h"
#include "grpcpp/channel.h"
#include "paramd/v1/coordinator.grpc.pb.h"
#include "server/log.h"
#include "server/snapshot/ownership.h"
#include "transport/grpc/channel.h"
#include "transport/grpc/successor.h"

namespace paramd::server {
namespace {

// Each try costs a name lookup, so the pause grows for as long as the error stays the same.
constexpr std::chrono::milliseconds kFirstPause(100);
constexpr std::chrono::milliseconds kLongestPause(1000);

absl::StatusOr<v1::ClusterStatus> Greet(v1::Coordinator::Stub& coordinator,
                                        const transport::Credentials& credentials) {
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(5));
  v1::ClusterStatus status;
  const absl::Status result = transport::FromGrpc(coordinator.GetStatus(&context, {}, &status));
  if (result.ok()) return status;
  // Refused credentials are worth another try too, since a rotation reaches each daemon in turn.
  const std::string cause = transport::ExplainConnectFailure(result, credentials);
  return cause.empty() ? Unavailable(result.message()) : Unavailable(cause);
}

v1::ShardMessage LeavingMessage() {
  v1::ShardMessage message;
  message.mutable_leaving();
  return message;
}

}  // namespace

// One Join stream. Sending is thread-safe, and does nothing once the stream is finished.
class Member::Connection {
 public:
  explicit Connection(v1::Coordinator::Stub& coordinator) : stream_(coordinator.Join(&context_)) {}

  bool Send(const v1::ShardMessage& message) {
    const MutexLock lock(write_mutex_);
    return !finished_ && stream_->Write(message);
  }

  absl::Status Report(const v1::ShardMessage::Progress& progress) {
    v1::ShardMessage message;
    *message.mutable_progress() = progress;
    return Send(message) ? absl::OkStatus() : absl::CancelledError("the epoch is over");
  }

  // Sends the answer. If the command wants none, a failure is logged here, or nobody would see it.
  void Answer(const v1::ShardMessage::Answer& answer) {
    if (answer.command_id() == 0) {
      if (answer.has_error()) Log({Severity::kError, answer.error().message()});
      return;
    }
    v1::ShardMessage message;
    *message.mutable_answer() = answer;
    Send(message);
  }

  bool Read(v1::Command& command) { return stream_->Read(&command); }

  // Call it only after Read has failed, or after Cancel.
  absl::Status Finish() {
    const MutexLock lock(write_mutex_);
    finished_ = true;
    absl::Status status = transport::FromGrpc(stream_->Finish());
    const bool refused = absl::IsInvalidArgument(status) || absl::IsAlreadyExists(status);
    if (refused) return status;
    return Unavailable(transport::IsRefusal(status) ? status.message() : "the connection was lost");
  }

  void Cancel() { context_.TryCancel(); }

 private:
  grpc::ClientContext context_;
  Mutex write_mutex_;
  bool finished_ ABSL_GUARDED_BY(write_mutex_) = false;
  std::unique_ptr<grpc::ClientReaderWriter<v1::ShardMessage, v1::Command>> stream_;
};

Member::Member(Options options, Shard& shard, DataDir& data_dir)
    : options_(std::move(options)),
      shard_(shard),
      data_dir_(data_dir),
      process_id_(RandomId()),
      remote_directory_(options_.coordinator, options_.credentials, shard.index()) {}

absl::Status Member::Run() {
  std::chrono::milliseconds pause = kFirstPause;
  for (absl::Status reported;; pause = std::min(pause * 11 / 10, kLongestPause)) {
    absl::Status status = Serve();
    options_.on_restored(false);
    if (absl::IsAlreadyExists(status) && has_served_) {
      return Annotate(status, "this daemon has been replaced");
    }
    // A new shard 0 that refuses this daemon is more likely to have the wrong flags.
    const bool stays = absl::IsInvalidArgument(status) && has_served_ && shard_.holds_copies();
    if (!stays && !absl::IsUnavailable(status) && !absl::IsAlreadyExists(status)) return status;
    const MutexLock lock(mutex_);
    if (!leaving_ && std::exchange(reported, status) != status) {
      pause = kFirstPause;
      Log({Severity::kWarning, absl::StrCat("waiting for the coordinator at ", options_.coordinator,
                                            ": ", status.message())});
    }
    if (!leaving_) left_.WaitFor(mutex_, pause);
    if (leaving_) return absl::OkStatus();
  }
}

void Member::Leave() {
  const MutexLock lock(mutex_);
  leaving_ = true;
  if (connection_ != nullptr) connection_->Send(LeavingMessage());
  left_.NotifyAll();
}

// A shard that was given a directory never falls back, since a wrong one is a mistake to report.
absl::StatusOr<std::filesystem::path> Member::FindSnapshotDir(const std::filesystem::path& theirs) {
  if (!options_.snapshot_dir.empty()) return options_.snapshot_dir;
  if (shard_.index() == 0 || s3::IsInS3(theirs)) return theirs;
  const std::filesystem::path& remote = remote_directory_.root();
  const auto names = StorageOf(remote).ListDirectory(remote);
  // The coordinator is of an older release, which its answer to the hello will say.
  if (absl::IsUnimplemented(names.status())) return theirs;
  if (!names.ok()) return Unavailable(names.status().message());
  // The owner's file has a random name, so a copy of the directory does not pass for it.
  if (const auto seen = ListDirectory(theirs); seen.ok() && *seen == *names) return theirs;
  Log({Severity::kInfo, absl::StrCat("this shard does not see the snapshot directory ",
                                     Quoted(theirs), ", so it uses that through shard 0")});
  return remote;
}

absl::Status Member::Serve() {
  // Each try has a new channel, so that the coordinator's name is looked up again.
  ASSIGN_OR_RETURN(const auto channel,
                   transport::NewChannel(options_.coordinator, options_.credentials));
  const auto coordinator = v1::Coordinator::NewStub(channel);
  ASSIGN_OR_RETURN(const v1::ClusterStatus cluster, Greet(*coordinator, options_.credentials));
  const absl::Cleanup disconnect = [&] { remote_directory_.Disconnect(); };
  ASSIGN_OR_RETURN(const std::filesystem::path snapshot_dir,
                   FindSnapshotDir(cluster.snapshot_dir()));
  const absl::StatusOr<std::string> directory_id = snapshot::ReadDirectoryId(snapshot_dir);
  // An outage of the storage says nothing about whether the directory is the coordinator's.
  if (!directory_id.ok() && !absl::IsNotFound(directory_id.status()) &&
      !StorageOf(snapshot_dir).is_file_system()) {
    return Unavailable(directory_id.status().message());
  }

  v1::ShardMessage first;
  v1::ShardMessage::Hello& hello = *first.mutable_hello();
  hello.set_protocol(kProtocol);
  hello.set_process_id(process_id_);
  hello.set_index(shard_.index());
  hello.set_address(options_.address);
  hello.set_node(options_.node);
  hello.set_node_id(options_.node_id);
  hello.set_holds_copies(shard_.holds_copies());
  hello.set_epoch(data_dir_.epoch());
  hello.set_device(shard_.device()->id().ToString());
  hello.set_limit_bytes(shard_.limit().host);
  hello.set_gpu_limit_bytes(shard_.limit().gpu);
  hello.set_snapshot_dir_id(directory_id.value_or(""));
  hello.set_lacks_snapshot_dir(snapshot_dir == remote_directory_.root());
  const auto connection = std::make_shared<Connection>(*coordinator);
  connection->Send(first);
  {
    const MutexLock lock(mutex_);
    connection_ = connection.get();
    if (leaving_) connection->Send(LeavingMessage());
  }
  const std::jthread watch = WhenThreadStarts([&] {
    return transport::WatchForSuccessor(channel, options_.coordinator, options_.credentials,
                                        [connection] { connection->Cancel(); });
  });
  const DiskAccess disk{snapshot_dir, std::bind_front(&Connection::Report, connection)};
  absl::Status dismissal = RunCommands(connection, disk);
  {
    const MutexLock lock(mutex_);
    connection_ = nullptr;
  }
  if (absl::IsUnavailable(dismissal)) return connection->Finish();
  connection->Cancel();
  connection->Finish().IgnoreError();
  return dismissal;
}

absl::Status Member::RunCommands(const std::shared_ptr<Connection>& connection,
                                 const DiskAccess& disk) {
  // Each copy has its own worker, so that one job's restore does not delay another's steps.
  std::map<std::uint64_t, Worker> workers;
  // Waits for the workers of dropped jobs, which may take long to give their memory back.
  std::optional<Worker> reaper(std::in_place);
  // Starts each Verify. It can name a job that is not loaded, whose worker no Drop would ever end.
  Worker verifier;
  // This releases an update that waits for a snapshot's disk, and a load that waits for a shard 0
  // that has vanished, so their workers can end.
  const absl::Cleanup suspend = [&] {
    remote_directory_.Disconnect();
    shard_.SuspendAll();
  };
  for (v1::Command command; connection->Read(command);) {
    if (command.has_dismiss()) {
      const v1::Command::Dismiss& dismiss = command.dismiss();
      return dismiss.has_error() ? DataLoss(dismiss.error().message()) : absl::OkStatus();
    }
    if (command.has_standing()) {
      options_.on_restored(command.standing().restored());
      continue;
    }
    if (command.has_ping()) {
      v1::ShardMessage::Answer answer;
      answer.set_command_id(command.id());
      connection->Answer(answer);
      continue;
    }
    if (command.has_abandon_save()) {
      shard_.AbandonSave(command);
      continue;
    }
    if (command.has_begin_epoch()) {
      shard_.SuspendAll();
      workers.clear();
      reaper.emplace();
      has_served_ = true;
      data_dir_.SetEpoch(command.stamp().epoch().number());
      connection->Answer(shard_.BeginEpoch(command));
      continue;
    }
    const std::uint64_t job_id = command.stamp().job_id();
    auto run = [this, &connection, &disk, command] {
      auto finish = [connection, rest = shard_.Start(command, disk)] {
        connection->Answer(rest());
      };
      if (!Shard::EndsInBackground(command)) return finish();
      RunInBackground(std::move(finish));
    };
    (command.has_verify() ? verifier : workers[job_id]).Post(std::move(run));
    if (command.has_drop()) {
      reaper->Post(
          [dropped = std::make_shared<decltype(workers)::node_type>(workers.extract(job_id))] {});
    }
  }
  return Unavailable("the stream ended");
}

void Member::RunInBackground(std::function<void()> work) {
  // The work is destroyed as soon as it has run, although the future keeps the lambda alive.
  const auto shared = std::make_shared<std::function<void()>>(std::move(work));
  std::future<void> done = WhenThreadStarts([&] {
    return std::async(std::launch::async, [shared] { std::exchange(*shared, nullptr)(); });
  });
  const MutexLock lock(mutex_);
  background_.remove_if([](const std::future<void>& earlier) {
    return earlier.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  });
  background_.push_back(std::move(done));
}

}  // namespace paramd::server
