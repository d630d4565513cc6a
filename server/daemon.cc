#include "server/daemon.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "core/headroom.h"
#include "core/host_device.h"
#include "core/limits.h"
#include "core/machine.h"
#include "core/s3/address.h"
#include "core/status.h"
#include "core/text.h"
#include "server/keeper/keeper_client.h"
#include "server/monitoring/exporter.h"
#include "server/monitoring/probes.h"
#include "server/rpc/coordinator_service.h"
#include "server/rpc/directory_service.h"
#include "server/rpc/member.h"
#include "server/rpc/peers.h"
#include "server/rpc/rpc_server.h"
#include "server/snapshot_dir.h"
#include "transport/addresses.h"
#include "transport/grpc/channel.h"
#include "transport/local/handover.h"
#include "transport/service.h"

namespace paramd::server {
namespace {

namespace fs = std::filesystem;

absl::Status ValidateNode(const std::string& node) {
  constexpr std::size_t kLongestName = 253;  // As for a host.
  if (node.size() <= kLongestName && Printable(node) == node) return absl::OkStatus();
  return InvalidArgument("--node must be printable text of at most ", kLongestName, " bytes");
}

absl::Status Validate(const DaemonOptions& options) {
  if (const auto limit = options.gpu_memory_limit_bytes) {
    if (!options.gpu) return InvalidArgument("--gpu-memory-limit needs --device cuda:N");
    if (*limit > options.gpu->free_bytes()) {
      return InvalidArgument("--gpu-memory-limit is ", FormatBytes(*limit), ", but ",
                             options.gpu->id().ToString(), " has only ",
                             FormatBytes(options.gpu->free_bytes()), " free");
    }
  }
  if (!options.node.empty()) RETURN_IF_ERROR(ValidateNode(options.node));
  if (options.data_dir.empty()) return InvalidArgument("--data-dir is empty");
  if (s3::IsInS3(options.data_dir)) {
    return InvalidArgument("--data-dir cannot be in S3, though --snapshot-dir can");
  }
  if (s3::IsInS3(options.snapshot_dir))
    RETURN_IF_ERROR(s3::Address::Of(options.snapshot_dir).status());
  if (options.settings.shards == 0 || options.settings.shards > kMaxShards) {
    return InvalidArgument("--shards is ", options.settings.shards, ", but must be 1 to ",
                           kMaxShards);
  }
  if (options.shard_index > 0 && options.coordinator.empty()) {
    return InvalidArgument("shard ", options.shard_index,
                           " needs --coordinator, shard 0's address");
  }
  RETURN_IF_ERROR(transport::ParseAddress(options.listen).status());
  for (const std::string& address :
       {options.advertise, options.coordinator, options.health_listen, options.metrics_listen}) {
    if (!address.empty()) RETURN_IF_ERROR(transport::ParseAddress(address).status());
  }
  return absl::OkStatus();
}

// `address` must have passed Validate.
std::string HostOf(const std::string& address) { return transport::ParseAddress(address)->host; }

bool IsWildcard(const std::string& host) { return host == "0.0.0.0" || host == "[::]"; }

std::shared_ptr<Device> HostDeviceOf(const DaemonOptions& options) {
  return NewHostDevice(options.threads.value_or(UsableCores()));
}

std::shared_ptr<Device> DeviceOf(const DaemonOptions& options) {
  return options.gpu ? options.gpu : HostDeviceOf(options);
}

// The default limits leave a tenth of the memory for rings, staging and the process itself.
TierBytes LimitsOf(const DaemonOptions& options) {
  const std::uint64_t gpu_free = options.gpu ? options.gpu->free_bytes() : 0;
  return {.gpu = options.gpu_memory_limit_bytes.value_or(gpu_free / 10 * 9),
          .host = options.memory_limit_bytes.value_or(
              std::min(UsableMemoryBytes(), MappableBytes()) / 10 * 9)};
}

// Returns the host at which trainers reach the shard.
std::string AdvertisedHost(const DaemonOptions& options) {
  if (!options.advertise.empty()) return HostOf(options.advertise);
  return IsWildcard(HostOf(options.listen)) ? HostName() : HostOf(options.listen);
}

// Whether anyone who can reach the machine could use the daemon, or listen in.
absl::StatusOr<bool> IsExposed(const DaemonOptions& options) {
  if (options.security.is_secure()) return false;
  const auto endpoints = transport::Resolve(options.listen);
  RETURN_IF_ERROR(Annotate(endpoints.status(), "cannot listen on " + options.listen));
  return !std::ranges::all_of(*endpoints, &transport::Endpoint::is_loopback);
}

// Finds unusable directories at the start, rather than at the first snapshot or trainer. A missing
// one is accepted, since a shard may start before the snapshot directory exists.
absl::Status CheckDirectories(const DaemonOptions& options) {
  const auto is_writable = [](const fs::path& path) { return access(path.c_str(), W_OK) == 0; };
  for (const fs::path& path : {options.data_dir, options.snapshot_dir}) {
    if (!is_writable(path) && errno != ENOENT) return ErrnoError("cannot write to " + Quoted(path));
  }
  if (options.shm_socket_dir.empty()) return absl::OkStatus();
  if (!options.shm_socket_dir.is_absolute()) {
    return InvalidArgument("--shm-socket-dir must be absolute, since trainers use the same path");
  }
  return Annotate(transport::Offer::Make(options.shm_socket_dir).status(),
                  "--shm-socket-dir " + Quoted(options.shm_socket_dir));
}

class DaemonImpl final : public Daemon {
 public:
  DaemonImpl(const DaemonOptions& options, DataDir data_dir, std::unique_ptr<Gate> gate,
             std::unique_ptr<KeeperClient> keeper)
      : data_dir_(std::move(data_dir)),
        gate_(std::move(gate)),
        keeper_(std::move(keeper)),
        grace_period_(options.settings.grace_period),
        admission_(options.max_connections),
        shard_(options.shard_index, DeviceOf(options), LimitsOf(options),
               options.snapshot_memory_bytes.value_or(LimitsOf(options).host / 8),
               SurroundingsOf(options)),
        ports_(shard_.device(), options.transports, options.shm_socket_dir),
        shard_service_(transport::NewShardService(shard_, ports_, admission_,
                                                  std::bind_front(&Gate::MayWrite, gate_.get()))) {}

  // The server stops first, so that no call outlives the members that it uses. The keeper's client
  // ends while the shard's descriptors are still open.
  ~DaemonImpl() override {
    server_.reset();
    keeper_.reset();
  }

  // Takes over the memory that a predecessor left with the keeper.
  absl::Status Inherit() {
    if (!keeper_) return absl::OkStatus();
    ASSIGN_OR_RETURN(KeptMemory kept, keeper_->Inherit());
    for (auto& [id, fds] : kept) {
      const absl::Status adopted = shard_.Adopt(id, std::move(fds));
      if (absl::IsDataLoss(adopted)) {
        Log({Severity::kError,
             absl::StrCat("dropping memory that the last daemon left: ", adopted.message())});
        keeper_->Release(id);
      } else {
        RETURN_IF_ERROR(adopted);
      }
    }
    if (shard_.holds_copies()) Log({Severity::kInfo, "took over the last daemon's memory"});
    return absl::OkStatus();
  }

  absl::Status Listen(const DaemonOptions& options) {
    std::vector services = {shard_service_.get()};
    if (options.shard_index == 0) {
      RETURN_IF_ERROR(OpenCoordinator(options));
      services.push_back(coordinator_.service.get());
      if (directory_service_) services.push_back(directory_service_.get());
    }
    ASSIGN_OR_RETURN(server_, RpcServer::Start(options.listen, services, gate_.get()));
    const int port = server_->port();
    address_ = absl::StrCat(HostOf(options.listen), ":", port);
    member_ = std::make_unique<Member>(Membership(options, port), shard_, data_dir_);
    return StartMonitoring(options);
  }

  const std::string& address() const override { return address_; }
  absl::Status Run() override {
    absl::Status status = member_->Run();
    if (keeper_ && shard_.holds_copies()) {
      Log({Severity::kWarning,
           "leaving jobs in memory, for a daemon that starts in a few minutes"});
    }
    return status;
  }

  void Stop() override { member_->Leave(); }

 private:
  Surroundings SurroundingsOf(const DaemonOptions& options) {
    const auto own_credentials = [this] { return gate_->OwnCredentials(); };
    const bool offers_nccl = options.gpu && options.transports.contains(transport::Kind::kNccl);
    return {keeper_.get(),
            PeerSources(PeerLinks(options.coordinator, own_credentials, /*tries_nccl=*/false)),
            options.gpu ? HostDeviceOf(options) : nullptr,
            PeerLinks(options.coordinator, own_credentials, offers_nccl),
            options.relay_memory_bytes.value_or(UINT64_MAX)};
  }

  absl::Status OpenCoordinator(const DaemonOptions& options) {
    fs::path snapshot_dir =
        options.snapshot_dir.empty() ? data_dir_.snapshots() : options.snapshot_dir;
    if (!s3::IsInS3(snapshot_dir)) {
      std::error_code unused;  // An empty result fails below.
      snapshot_dir = fs::absolute(snapshot_dir, unused);
    }
    ASSIGN_OR_RETURN(std::unique_ptr<Catalog> catalog, Catalog::Open(data_dir_.catalog()));
    ASSIGN_OR_RETURN(snapshot::Store store,
                     OpenSnapshotDir(snapshot_dir, *catalog, data_dir_.lock_id()));
    if (!s3::IsInS3(snapshot_dir)) {
      directory_service_ = NewDirectoryService(snapshot_dir, store.owner_file());
    }
    Settings settings = options.settings;
    settings.snapshots_are_in_data_dir = options.snapshot_dir.empty();
    ASSIGN_OR_RETURN(coordinator_, StartCoordinator(settings, std::move(catalog), std::move(store),
                                                    admission_, *gate_));
    return absl::OkStatus();
  }

  Member::Options Membership(const DaemonOptions& options, int port) {
    // The containers of one host have names of their own, but share its boot id.
    Member::Options membership{.coordinator = options.coordinator,
                               .address = options.advertise,
                               .node = options.node.empty() ? Printable(HostName()) : options.node,
                               .node_id = options.node.empty() ? BootId() : options.node,
                               .snapshot_dir = options.snapshot_dir,
                               .credentials = gate_->OwnCredentials(),
                               .on_restored = [this](bool restored) { SetReady(restored); }};
    if (membership.address.empty()) {
      membership.address = absl::StrCat(AdvertisedHost(options), ":", port);
    }
    if (coordinator_.service) {
      const bool wildcard = IsWildcard(HostOf(options.listen));
      membership.coordinator = wildcard ? absl::StrCat("127.0.0.1:", port) : address_;
      if (gate_->tls()) membership.credentials.server_name = AdvertisedHost(options);
    }
    return membership;
  }

  absl::Status StartMonitoring(const DaemonOptions& options) {
    if (!options.health_listen.empty()) {
      ASSIGN_OR_RETURN(probes_, Probes::Listen(options.health_listen));
    }
    if (!options.metrics_listen.empty()) {
      ASSIGN_OR_RETURN(exporter_,
                       Exporter::Listen(options.metrics_listen, [this] { return Read(); }));
    }
    const auto announce = [](const char* what, const std::string& address, int port) {
      Log({Severity::kInfo, absl::StrCat("serving ", what, " on ", HostOf(address), ":", port)});
    };
    if (probes_) announce("health", options.health_listen, probes_->port());
    if (exporter_) announce("metrics", options.metrics_listen, exporter_->port());
    return absl::OkStatus();
  }

  void SetReady(bool ready) {
    ready_ = ready;
    if (probes_) probes_->SetReady(ready);
  }

  Readings Read() {
    Readings readings{.shard = shard_.index(),
                      .ready = ready_,
                      .reserved = shard_.reserved(),
                      .limit = shard_.limit(),
                      .meter = &ports_.meter(),
                      .refused_calls = gate_->refused_calls(),
                      .grace_period = grace_period_};
    if (const auto tls = gate_->tls()) readings.certificate_expiry = tls->expiry;
    if (coordinator_.service) readings.cluster = coordinator_.status();
    return readings;
  }

  DataDir data_dir_;
  std::unique_ptr<Gate> gate_;
  std::unique_ptr<KeeperClient> keeper_;  // May be null.
  std::optional<Seconds> grace_period_;
  transport::Admission admission_;
  Shard shard_;
  transport::PortRegistry ports_;
  std::unique_ptr<grpc::Service> shard_service_;
  RunningCoordinator coordinator_;
  std::unique_ptr<grpc::Service> directory_service_;  // May be null.
  std::unique_ptr<RpcServer> server_;
  std::unique_ptr<Member> member_;
  std::string address_;
  std::atomic<bool> ready_ = false;
  std::unique_ptr<Probes> probes_;
  std::unique_ptr<Exporter> exporter_;
};

}  // namespace

absl::Status Daemon::Check(const DaemonOptions& options) { return Validate(options); }

absl::StatusOr<std::unique_ptr<Daemon>> Daemon::Start(const DaemonOptions& options) {
  RETURN_IF_ERROR(Validate(options));
  ASSIGN_OR_RETURN(
      std::unique_ptr<Gate> gate,
      Gate::Open(options.security, transport::WithoutBrackets(AdvertisedHost(options))));
  ASSIGN_OR_RETURN(const bool exposed, IsExposed(options));
  if (exposed && !options.security.insecure) {
    return InvalidArgument(options.listen,
                           " is beyond loopback, which needs TLS (--tls-cert, --tls-key, --tls-ca) "
                           "and either --token-file or --mutual-tls; or pass --insecure");
  }
  if (exposed && !options.security.token_file.empty()) {
    return InvalidArgument(
        options.listen, " is beyond loopback, where tokens need TLS ",
        "(--tls-cert, --tls-key, --tls-ca); 'paramctl credentials' makes the files");
  }
  RETURN_IF_ERROR(CheckDirectories(options));
  ASSIGN_OR_RETURN(DataDir data_dir, DataDir::Open(options.data_dir));
  std::unique_ptr<KeeperClient> keeper;
  if (!options.keeper_command.empty()) {
    ASSIGN_OR_RETURN(keeper, KeeperClient::Open(options.data_dir, options.keeper_command));
  }
  auto daemon = std::make_unique<DaemonImpl>(options, std::move(data_dir), std::move(gate),
                                             std::move(keeper));
  if (const absl::Status inherited = daemon->Inherit(); !inherited.ok()) {
    return FailedPrecondition("cannot take over the last daemon's memory: ", inherited.message(),
                              "; to return its jobs to their snapshots instead, remove ",
                              Quoted(KeeperSocket::PathIn(options.data_dir)));
  }
  RETURN_IF_ERROR(daemon->Listen(options));
  if (options.security.insecure && options.security.token_file.empty() &&
      !options.security.mutual_tls) {
    Log({Severity::kWarning,
         "--insecure: jobs are not safe from whoever can reach " + daemon->address()});
  }
  return daemon;
}

}  // namespace paramd::server
