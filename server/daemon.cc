#include "server/daemon.h"

#include "core/host_device.h"
#include "core/limits.h"
#include "core/machine.h"
#include "core/status.h"
#include "core/text.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "server/rpc/coordinator_service.h"
#include "server/rpc/member.h"
#include "transport/grpc/channel.h"
#include "transport/service.h"

namespace paramd::server {
namespace {

absl::Status Validate(const DaemonOptions& options) {
  if (const auto limit = options.gpu_memory_limit_bytes) {
    if (!options.gpu) return InvalidArgument("--gpu-memory-limit needs --device cuda:N");
    if (*limit > options.gpu->free_bytes()) {
      return InvalidArgument("--gpu-memory-limit is ", FormatBytes(*limit), ", but ",
                             options.gpu->id().ToString(), " has only ",
                             FormatBytes(options.gpu->free_bytes()), " free");
    }
  }
  if (options.data_dir.empty()) return InvalidArgument("--data-dir is empty");
  if (options.settings.shards == 0 || options.settings.shards > kMaxShards) {
    return InvalidArgument("--shards is ", options.settings.shards, ", but must be 1 to ",
                           kMaxShards);
  }
  if (options.shard_index > 0 && options.coordinator.empty()) {
    return InvalidArgument("shard ", options.shard_index,
                           " needs --coordinator, shard 0's address");
  }
  for (const std::string& address : {options.advertise, options.coordinator}) {
    if (!address.empty()) RETURN_IF_ERROR(transport::ParseAddress(address).status());
  }
  return absl::OkStatus();
}

bool IsWildcard(const std::string& host) { return host == "0.0.0.0" || host == "[::]"; }

std::shared_ptr<Device> DeviceOf(const DaemonOptions& options) {
  if (options.gpu) return options.gpu;
  return NewHostDevice(options.threads.value_or(UsableCores()));
}

// The tenth that is left is for rings, staging and the process itself.
TierBytes LimitsOf(const DaemonOptions& options) {
  const std::uint64_t gpu_free = options.gpu ? options.gpu->free_bytes() : 0;
  return {.gpu = options.gpu_memory_limit_bytes.value_or(gpu_free / 10 * 9),
          .host = options.memory_limit_bytes.value_or(UsableMemoryBytes() / 10 * 9)};
}

class DaemonImpl final : public Daemon {
 public:
  DaemonImpl(const DaemonOptions& options, DataDir data_dir)
      : data_dir_(std::move(data_dir)),
        admission_(options.max_connections),
        shard_(options.shard_index, DeviceOf(options), LimitsOf(options),
               options.snapshot_memory_bytes.value_or(LimitsOf(options).host / 8)),
        shard_service_(transport::NewShardService(shard_, options.transports, admission_)) {}

  ~DaemonImpl() override {
    // Streams never end by themselves, so this only lets last messages out.
    if (server_)
      server_->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(200));
  }

  absl::Status Listen(const DaemonOptions& options) {
    ASSIGN_OR_RETURN(const transport::HostPort listen, transport::ParseAddress(options.listen));
    if (options.shard_index == 0) RETURN_IF_ERROR(OpenCoordinator(options));

    [[maybe_unused]] static const bool kPluginsEnabled = [] {
      grpc::EnableDefaultHealthCheckService(true);
      grpc::reflection::InitProtoReflectionServerBuilderPlugin();
      return true;
    }();
    grpc::ServerBuilder builder;
    transport::ConfigureServer(builder);
    int port = 0;
    builder.AddListeningPort(options.listen, grpc::InsecureServerCredentials(), &port);
    builder.RegisterService(shard_service_.get());
    if (coordinator_service_) builder.RegisterService(coordinator_service_.get());
    server_ = builder.BuildAndStart();
    if (!server_) {
      return Unavailable("cannot listen on ", options.listen,
                         ": the port is in use, or the host is not this machine");
    }

    const bool wildcard = IsWildcard(listen.host);
    address_ = absl::StrCat(listen.host, ":", port);
    Member::Options membership{options.coordinator, options.advertise, options.snapshot_dir};
    if (coordinator_service_) {
      membership.coordinator = wildcard ? absl::StrCat("127.0.0.1:", port) : address_;
    }
    if (membership.address.empty()) {
      membership.address = wildcard ? absl::StrCat(HostName(), ":", port) : address_;
    }
    member_ = std::make_unique<Member>(std::move(membership), shard_, data_dir_);
    return absl::OkStatus();
  }

  const std::string& address() const override { return address_; }
  absl::Status Run() override { return member_->Run(); }
  void Stop() override { member_->Leave(); }

 private:
  absl::Status OpenCoordinator(const DaemonOptions& options) {
    std::error_code unused;  // An empty result fails below.
    const std::filesystem::path snapshot_dir = std::filesystem::absolute(
        options.snapshot_dir.empty() ? data_dir_.snapshots() : options.snapshot_dir, unused);
    ASSIGN_OR_RETURN(snapshot::Store store, snapshot::Store::Open(snapshot_dir));
    ASSIGN_OR_RETURN(std::unique_ptr<Catalog> catalog, Catalog::Open(data_dir_.catalog()));
    ASSIGN_OR_RETURN(
        coordinator_service_,
        NewCoordinatorService(options.settings, std::move(catalog), std::move(store), admission_));
    return absl::OkStatus();
  }

  DataDir data_dir_;
  transport::Admission admission_;
  Shard shard_;
  std::unique_ptr<grpc::Service> shard_service_;
  std::unique_ptr<grpc::Service> coordinator_service_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<Member> member_;
  std::string address_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Daemon>> Daemon::Start(const DaemonOptions& options) {
  RETURN_IF_ERROR(Validate(options));
  ASSIGN_OR_RETURN(DataDir data_dir, DataDir::Open(options.data_dir));
  auto daemon = std::make_unique<DaemonImpl>(options, std::move(data_dir));
  RETURN_IF_ERROR(daemon->Listen(options));
  return daemon;
}

}  // namespace paramd::server
