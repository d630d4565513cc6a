#include "transport/security/socket_owner.h"

#include <gtest/gtest.h>
#include <netinet/in.h>

#include "core/unique_fd.h"

namespace paramd::transport {
namespace {

class SocketOwnerTest : public testing::TestWithParam<decltype(&SocketOwner)> {};

TEST_P(SocketOwnerTest, NamesTheUserOfAnOpenSocketOnly) {
  const auto owner_of = GetParam();
  const Endpoint any_port = Resolve("127.0.0.1:0")->front();
  UniqueFd listener(socket(AF_INET, SOCK_STREAM, 0));
  ASSERT_EQ(bind(listener.get(), any_port.get(), any_port.length()), 0);
  ASSERT_EQ(listen(listener.get(), 1), 0);
  const Endpoint server = LocalEnd(listener.get()).value();
  UniqueFd caller(socket(AF_INET, SOCK_STREAM, 0));
  ASSERT_EQ(connect(caller.get(), server.get(), server.length()), 0);
  const Endpoint client = LocalEnd(caller.get()).value();

  EXPECT_EQ(owner_of(server, std::nullopt).value(), geteuid());
  EXPECT_EQ(owner_of(client, server).value(), geteuid());
  // The listener does not stand in for a connection that it does not have.
  EXPECT_TRUE(absl::IsNotFound(owner_of(server, server.WithPort(1)).status()));

  // The kernel keeps a closed socket for a while, and calls it root's.
  caller = UniqueFd();
  EXPECT_TRUE(absl::IsNotFound(owner_of(client, server).status()));
  listener = UniqueFd();
  EXPECT_TRUE(absl::IsNotFound(owner_of(server, std::nullopt).status()));
}

INSTANTIATE_TEST_SUITE_P(BothSources, SocketOwnerTest,
                         testing::Values(&SocketOwner, &ListedSocketOwner));

}  // namespace
}  // namespace paramd::transport
