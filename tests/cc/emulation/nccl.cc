// libnccl.so.2 for the emulated GPUs: sends and receives between two processes, over a Unix socket.
//
// It is as unhelpful as the real one may be. Every call is still in progress when it returns, a
// kernel reaches its stream only later, and a dead peer goes unnoticed. It also dies if a process
// has two operations pending at once, which on a GPU can deadlock. It refuses two ranks on one GPU,
// unless $NCCL_HOSTID says that they are on different hosts.
#include <nccl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <random>
#include <string>
#include <utility>

#include "tests/cc/emulation/gpus.h"
#include "tests/cc/emulation/memory.h"
#include "tests/cc/emulation/streams.h"

namespace emulation = paramd::emulation;

namespace {

struct Channel {
  ~Channel() { close(socket); }

  int socket = -1;
  std::atomic<bool> aborted = false;
};

std::atomic<int> pending_operations = 0;

int NewSocket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }

}  // namespace

// NOLINTBEGIN(readability-*): the names are NCCL's.
struct ncclComm {
  ~ncclComm() {
    close(listener);
    close(claim);
  }

  // Binds a name that the other rank would choose too, if it had the same GPU.
  bool ClaimGpu(const ncclUniqueId& id) {
    const char* const host = std::getenv("NCCL_HOSTID");
    const std::string name =
        std::string(id.internal) + "/" + (host == nullptr ? "" : host) + "/" + std::to_string(gpu);
    sockaddr_un claimed{.sun_family = AF_UNIX};
    name.copy(claimed.sun_path + 1, sizeof(claimed.sun_path) - 1);
    return bind(claim, reinterpret_cast<const sockaddr*>(&claimed), sizeof(claimed)) == 0;
  }

  bool Connect() {
    const auto* where = reinterpret_cast<const sockaddr*>(&address);
    if (rank == 0) {
      channel->socket = accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    } else if (const int fd = NewSocket(); connect(fd, where, sizeof(address)) == 0) {
      channel->socket = fd;
    } else {
      close(fd);
    }
    return channel->socket >= 0;
  }

  ncclResult_t Post(const void* data, std::size_t bytes, ncclDataType_t type, int peer,
                    cudaStream_t on, bool sends) {
    if (type != ncclUint8 || peer != 1 - rank || channel->socket < 0 || posted) {
      return ncclInvalidUsage;
    }
    if (gpu != emulation::CurrentGpu()) return ncclInvalidArgument;
    if (++pending_operations > 1) emulation::Die("two NCCL operations are pending at once");
    stream = on;
    posted = [=, channel = channel, moved = std::size_t{0}]() mutable {
      const emulation::MemoryMap memory;
      const emulation::Region* const region = memory.Find(data, bytes);
      if (region == nullptr) emulation::Die("NCCL was given memory that is not a GPU's");
      std::byte* const contents = memory.Contents(data, bytes);
      // Waits briefly for the peer. Otherwise each socket buffer's worth would cost one of the
      // caller's polls.
      pollfd ready{channel->socket, static_cast<short>(sends ? POLLOUT : POLLIN)};
      while (moved < bytes && !channel->aborted) {
        poll(&ready, 1, 2);
        const ssize_t count =
            sends ? send(channel->socket, contents + moved, bytes - moved, MSG_NOSIGNAL)
                  : recv(channel->socket, contents + moved, bytes - moved, 0);
        if (count <= 0) return false;
        moved += count;
      }
      --pending_operations;
      return true;
    };
    return ncclInProgress;
  }

  int rank;
  int gpu = emulation::CurrentGpu();
  sockaddr_un address{.sun_family = AF_UNIX};
  int listener = -1;
  int claim = NewSocket();
  std::shared_ptr<Channel> channel = std::make_shared<Channel>();
  emulation::Task posted;
  cudaStream_t stream = nullptr;
};

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  const std::string name = "emulated-nccl-" + std::to_string(random()) + std::to_string(random());
  *id = {};
  name.copy(id->internal, sizeof(id->internal));
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const ncclConfig_t wanted = NCCL_CONFIG_INITIALIZER;
  if (ranks != 2 || config->magic != wanted.magic || config->version < NCCL_VERSION(2, 14, 0) ||
      config->size < offsetof(ncclConfig_t, blocking) + sizeof(int) || config->blocking != 0) {
    return ncclInvalidArgument;
  }
  ncclComm& self = *(*comm = new ncclComm{rank});
  std::memcpy(self.address.sun_path + 1, id.internal, sizeof(self.address.sun_path) - 1);
  if (!self.ClaimGpu(id)) return ncclInvalidUsage;
  if (rank == 1) return ncclInProgress;
  self.listener = NewSocket();
  const auto* where = reinterpret_cast<const sockaddr*>(&self.address);
  const bool listens =
      bind(self.listener, where, sizeof(self.address)) == 0 && listen(self.listener, 1) == 0;
  return listens ? ncclInProgress : ncclSystemError;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  *state = comm->posted || (comm->channel->socket < 0 && !comm->Connect()) ? ncclInProgress
                                                                           : ncclSuccess;
  if (comm->posted) {
    const int previous = emulation::CurrentGpu();
    cudaSetDevice(comm->gpu);
    emulation::Enqueue(comm->stream, std::exchange(comm->posted, nullptr));
    cudaSetDevice(previous);
  }
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm->gpu != emulation::CurrentGpu()) emulation::Die("NCCL would make a context on GPU 0");
  if (comm->posted) --pending_operations;
  comm->channel->aborted = true;
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* data, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return comm->Post(data, count, type, peer, stream, /*sends=*/true);
}

ncclResult_t ncclRecv(void* data, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return comm->Post(data, count, type, peer, stream, /*sends=*/false);
}

const char* ncclGetErrorString(ncclResult_t) { return "invalid usage"; }
// NOLINTEND(readability-*)
