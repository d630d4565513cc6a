#include "tests/cc/expect.h"
#include "transport/grpc/channel.h"
#include "transport/grpc/frame.h"

namespace paramd::transport {
namespace {

using absl::StatusCode;
using test::Fails;

TEST(FrameCodec, ReadsAndWritesThePlainMessageCutAnywhere) {
  v1::Frame plain;
  plain.mutable_header()->set_ring_slot(3);
  plain.set_payload(std::string(300, 'x') + "end");
  const std::string wire = plain.SerializeAsString();
  for (std::size_t cut = 0; cut <= wire.size(); ++cut) {
    const std::array slices = {grpc::Slice(wire.substr(0, cut)), grpc::Slice(wire.substr(cut))};
    const absl::StatusOr<Frame> frame = Decode({slices.data(), slices.size()});
    ASSERT_OK(frame);
    grpc::Slice again;
    ASSERT_TRUE(Encode(*frame).DumpToSingleSlice(&again).ok());
    ASSERT_EQ(std::string(again.begin(), again.end()), wire);
    const bool ends_a_field = cut == 0 || cut == 4 || cut == wire.size();
    ASSERT_EQ(Decode({slices.data(), 1}).ok(), ends_a_field) << cut;
  }
}

TEST(Address, IsHostAndPort) {
  for (const char* good : {"localhost:1", "[::1]:7070", "shard-0.paramd.svc:65535"}) {
    EXPECT_OK(ParseAddress(good));
  }
  for (const char* bad : {"", "localhost", ":1", "a:65536", "a:b", "http://a:1", "unix:/x:1"}) {
    EXPECT_TRUE(Fails(ParseAddress(bad), StatusCode::kInvalidArgument, "HOST:PORT")) << bad;
  }
}

}  // namespace
}  // namespace paramd::transport
