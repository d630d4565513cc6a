// The device under test: $PARAMD_TEST_DEVICE, or the host. A program that names a GPU which is
// not there exits with 77, and says why.
#pragma once

#include <memory>
#include <vector>

#include "core/gpu.h"
#include "tests/cc/tensors.h"

namespace paramd::test {

DeviceId TestDeviceId();
inline bool OnGpu() { return !TestDeviceId().is_host(); }
const std::shared_ptr<Device>& TestDevice();

Buffer CopyTo(Device& device, const Buffer& memory);

template <typename T = float>
Buffer OnDevice(std::vector<T> values) {
  return CopyTo(*TestDevice(), Share(std::move(values)));
}

// The memory may be on the host or on the test device.
template <typename T = float>
std::vector<T> ValuesOf(const Buffer& memory) {
  std::vector<T> values(memory.view.size() / sizeof(T));
  const std::unique_ptr<Stream> stream = TestDevice()->NewStream();
  stream->Copy(View::OfHost(std::span(values)), memory.view);
  PARAMD_CHECK(stream->Record().Wait().ok());
  return values;
}

}  // namespace paramd::test
