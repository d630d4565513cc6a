#include "core/descriptors.h"

#include <sys/socket.h>

#include <array>
#include <cstring>

#include "core/status.h"

namespace paramd {
namespace {

struct DescriptorMessage {
  explicit DescriptorMessage(std::span<const std::byte> bytes)
      : data{const_cast<std::byte*>(bytes.data()), bytes.size()} {}

  iovec data;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMostDescriptors * sizeof(int))> control{};
  msghdr header{.msg_iov = &data,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

}  // namespace

absl::Status SendWithDescriptors(int socket, std::span<const std::byte> bytes,
                                 std::span<const int> fds) {
  PARAMD_CHECK(fds.size() <= kMostDescriptors);
  DescriptorMessage message(bytes);
  if (!fds.empty()) {
    cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
    *rights = {
        .cmsg_len = CMSG_LEN(fds.size_bytes()), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(CMSG_DATA(rights), fds.data(), fds.size_bytes());
  }
  message.header.msg_controllen = fds.empty() ? 0 : CMSG_SPACE(fds.size_bytes());
  if (TEMP_FAILURE_RETRY(sendmsg(socket, &message.header, MSG_NOSIGNAL)) < 0) {
    return ErrnoError("cannot pass descriptors");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<UniqueFd>> ReceiveWithDescriptors(int socket,
                                                             std::span<std::byte> bytes) {
  DescriptorMessage message(bytes);
  const ssize_t received = TEMP_FAILURE_RETRY(recvmsg(socket, &message.header, MSG_CMSG_CLOEXEC));
  if (received == 0 || (received < 0 && errno == ECONNRESET)) {
    return Unavailable("the other process has hung up");
  }
  if (received < 0) return ErrnoError("cannot receive descriptors");
  std::vector<int> numbers;
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    numbers.resize((rights->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    std::memcpy(numbers.data(), CMSG_DATA(rights), numbers.size() * sizeof(int));
  }
  std::vector<UniqueFd> fds(numbers.begin(), numbers.end());
  if ((message.header.msg_flags & MSG_CTRUNC) != 0) {
    return ResourceExhausted("the descriptors did not arrive; too many files may be open");
  }
  return fds;
}

}  // namespace paramd
