#include "tests/cc/device.h"

#include <gtest/gtest.h>

#include <csignal>
#include <cstdlib>
#include <iostream>

#include "core/host_device.h"
#include "core/text.h"

namespace paramd::test {

DeviceId TestDeviceId() {
  const char* const name = std::getenv("PARAMD_TEST_DEVICE");
  return DeviceId::Parse(name == nullptr ? "cpu" : name).value();
}

const std::shared_ptr<Device>& TestDevice() {
  static const auto& device = *new std::shared_ptr<Device>(
      OnGpu() ? OpenGpu(TestDeviceId().index).value() : NewHostDevice());
  return device;
}

Buffer CopyTo(Device& device, const Buffer& memory) {
  Buffer copy = device.Allocate(memory.view.size()).value();
  PARAMD_CHECK(CopyNow(*device.NewStream(), copy.view, memory.view).ok());
  return copy;
}

}  // namespace paramd::test

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
  // NCCL refuses two ranks on one GPU, unless they seem to be on different hosts.
  setenv("NCCL_HOSTID", paramd::RandomHex().c_str(), 1);
  setenv("NCCL_NET", "Socket", 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  if (paramd::test::OnGpu()) {
    if (const auto gpu = paramd::OpenGpu(paramd::test::TestDeviceId().index); !gpu.ok()) {
      std::cout << "Skipped: " << gpu.status().message() << '\n';
      return 77;
    }
  }
  return RUN_ALL_TESTS();
}
