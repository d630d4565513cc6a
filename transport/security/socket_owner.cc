#include "transport/security/socket_owner.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <cstring>
#include <fstream>
#include <limits>
#include <set>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "core/status.h"
#include "core/unique_fd.h"

namespace paramd::transport {
namespace {

constexpr uid_t kOverflowUser = 65534;

absl::Status NoSuchSocket() { return NotFound("there is no such socket"); }

// A socket in any other state may have lost its process, and then shows as root's.
int WantedState(const std::optional<Endpoint>& remote) {
  return remote ? TCP_ESTABLISHED : TCP_LISTEN;
}

absl::StatusOr<uid_t> DiagnosedSocketOwner(const Endpoint& local,
                                           const std::optional<Endpoint>& remote) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{};
  request.header = {sizeof(request), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST};
  request.body.sdiag_family = static_cast<std::uint8_t>(local.family());
  request.body.sdiag_protocol = IPPROTO_TCP;
  inet_diag_sockid& id = request.body.id;
  id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;
  const auto put = [](const Endpoint& end, void* host, std::uint16_t& port) {
    const std::string bytes = end.host_bytes();
    bytes.copy(static_cast<char*>(host), bytes.size());
    port = htons(static_cast<std::uint16_t>(end.port()));
  };
  put(local, id.idiag_src, id.idiag_sport);
  if (remote) put(*remote, id.idiag_dst, id.idiag_dport);

  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } reply{};
  // The kernel answers before `send` returns.
  const UniqueFd kernel(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  if (!kernel.valid() || send(kernel.get(), &request, sizeof(request), 0) < 0 ||
      recv(kernel.get(), &reply, sizeof(reply), MSG_DONTWAIT) < 0) {
    return Unavailable("the kernel has no socket diagnostics");
  }
  // A kernel without TCP diagnostics gives the same error as for a missing socket, so any error
  // falls back on /proc/net.
  if (reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY) return Unavailable("the kernel found none");
  if (reply.body.idiag_state != WantedState(remote)) return NoSuchSocket();
  return reply.body.idiag_uid;
}

// Formats an address as /proc/net/tcp does: each 32 bits are a number in this machine's byte order.
std::string Listed(const std::string& host_bytes, int port) {
  std::string text;
  for (std::size_t at = 0; at < host_bytes.size(); at += sizeof(std::uint32_t)) {
    std::uint32_t word = 0;
    std::memcpy(&word, &host_bytes[at], sizeof(word));
    absl::StrAppendFormat(&text, "%08X", word);
  }
  return absl::StrFormat("%s:%04X", text, port);
}

// An IPv4 address may also belong to an IPv6 socket.
std::set<std::string> Spellings(const Endpoint& end) {
  std::set spellings = {Listed(end.host_bytes(), end.port())};
  if (end.family() == AF_INET) {
    spellings.insert(Listed(std::string(10, '\0') + "\xff\xff" + end.host_bytes(), end.port()));
  }
  return spellings;
}

// In a user namespace, all the users that it does not map show as one.
bool MapsEveryUser() {
  uid_t inside = 0;
  uid_t outside = 0;
  uid_t count = 0;
  std::ifstream("/proc/self/uid_map") >> inside >> outside >> count;
  return count == std::numeric_limits<uid_t>::max();
}

}  // namespace

absl::StatusOr<uid_t> ListedSocketOwner(const Endpoint& local,
                                        const std::optional<Endpoint>& remote) {
  constexpr std::size_t kLocal = 1;
  constexpr std::size_t kRemote = 2;
  constexpr std::size_t kState = 3;
  constexpr std::size_t kUser = 7;
  std::set<std::string> locals = Spellings(local);
  if (!remote) {
    locals.insert(Listed(std::string(local.host_bytes().size(), '\0'), local.port()));
    locals.insert(Listed(std::string(sizeof(in6_addr), '\0'), local.port()));
  }
  const std::set<std::string> remotes = remote ? Spellings(*remote) : std::set<std::string>();
  const std::string state = absl::StrFormat("%02X", WantedState(remote));
  std::set<uid_t> owners;
  bool is_listed = false;
  for (const char* path : {"/proc/net/tcp", "/proc/net/tcp6"}) {
    std::ifstream table(path);
    is_listed |= table.is_open();
    for (std::string line; std::getline(table, line);) {
      const std::vector<std::string> row = absl::StrSplit(line, ' ', absl::SkipEmpty());
      uid_t owner = 0;
      if (row.size() > kUser && row[kState] == state && locals.contains(row[kLocal]) &&
          (!remote || remotes.contains(row[kRemote])) && absl::SimpleAtoi(row[kUser], &owner)) {
        owners.insert(owner);
      }
    }
  }
  if (!is_listed) return Unavailable("cannot read /proc/net/tcp");
  if (owners.empty()) return NoSuchSocket();
  if (owners.size() > 1) return Unavailable("several users have sockets there");
  return *owners.begin();
}

absl::StatusOr<uid_t> SocketOwner(const Endpoint& local, const std::optional<Endpoint>& remote) {
  absl::StatusOr<uid_t> owner = DiagnosedSocketOwner(local, remote);
  if (absl::IsUnavailable(owner.status())) owner = ListedSocketOwner(local, remote);
  if (owner.ok() && *owner == kOverflowUser && !MapsEveryUser()) {
    return PermissionDenied("its user is outside this user namespace");
  }
  return owner;
}

}  // namespace paramd::transport
