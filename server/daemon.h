#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/gpu.h"
#include "server/coordinator/settings.h"
#include "server/security/options.h"
#include "transport/grpc/admission.h"
#include "transport/kind.h"

namespace paramd::server {

struct DaemonOptions {
  std::string listen = "127.0.0.1:7070";  // Port 0 picks a free one.
  std::string advertise;                  // Default: where it listens.
  std::string health_listen;              // Default: nowhere.
  std::string metrics_listen;             // Default: nowhere.
  SecurityOptions security;
  std::filesystem::path data_dir;
  std::filesystem::path snapshot_dir;  // Default: under shard 0's data directory.
  std::string node;                    // Default: this host.
  // See KeeperClient::Open. Without it, the daemon's memory ends with the daemon.
  std::vector<std::string> keeper_command;
  std::uint32_t shard_index = 0;
  Settings settings;                                    // Only shard 0 uses the settings.
  std::string coordinator;                              // Shard 0's address, for the other shards.
  std::shared_ptr<Gpu> gpu;                             // If null, all state lives in host memory.
  std::optional<std::uint64_t> memory_limit_bytes;      // Default: most of the machine's.
  std::optional<std::uint64_t> gpu_memory_limit_bytes;  // Default: most of what is free.
  std::optional<std::uint64_t> snapshot_memory_bytes;   // Default: an eighth of the host's limit.
  std::optional<std::uint64_t> relay_memory_bytes;      // Default: what jobs leave free.
  std::size_t max_connections = transport::Admission::kDefaultLimit;
  std::optional<int> threads;  // Default: one for each usable core.
  // NCCL is off by default, since it opens listening ports of its own on the machine's network.
  std::set<transport::Kind> transports = {transport::Kind::kShm, transport::Kind::kCudaIpc};
  std::filesystem::path shm_socket_dir;  // Default: abstract sockets.
};

// One shard server, and the coordinator too if it is shard 0.
class Daemon {
 public:
  // Makes those of Start's checks that need no file, network or device.
  static absl::Status Check(const DaemonOptions& options);
  // The daemon is listening when this returns.
  static absl::StatusOr<std::unique_ptr<Daemon>> Start(const DaemonOptions& options);
  virtual ~Daemon() = default;

  virtual const std::string& address() const = 0;

  // Serves until Stop has taken effect. An error means that it could not join the cluster, or that
  // some job could not be saved.
  virtual absl::Status Run() = 0;

  // Asks the cluster to save its jobs, after which Run returns. Any thread may call it.
  virtual void Stop() = 0;
};

}  // namespace paramd::server
