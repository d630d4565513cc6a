#include "python/native/torch_device.h"

#include "core/status.h"
#include "python/native/tensors.h"
#include "python/native/waiting.h"

namespace paramd::python {
namespace {

absl::StatusOr<Buffer> AllocateByTorch(const nb::callable& allocate, std::size_t bytes) {
  const nb::gil_scoped_acquire locked;
  ReleaseFinished();  // Frees what the cache has just evicted, so that torch can reuse it.
  if (PyErr_Occurred() != nullptr) return PythonRaised();
  try {
    const nb::object tensor = allocate(bytes);
    return Share(nb::cast<Array>(tensor));
  } catch (nb::python_error& error) {
    // Running out of memory becomes a status, since it is harmless if it only stops a prefetch.
    if (error.matches(PyExc_RuntimeError)) return ResourceExhausted(nb::str(error.value()).c_str());
    error.restore();
    return PythonRaised();
  }
}

}  // namespace

TorchDevice::TorchDevice(const std::string& name, const nb::callable& allocate)
    : allocate_(KeepAlive(allocate)) {
  const DeviceId id = Blocking([&] { return DeviceId::Parse(name); });
  if (!id.is_host()) gpu_ = Blocking([&] { return OpenGpu(id.index); });
}

void TorchDevice::Configure(client::JobOptions& options) const {
  if (!gpu_) return;
  options.device = gpu_;
  options.allocate = [held = allocate_](std::size_t bytes) {
    return AllocateByTorch(*held, bytes);
  };
}

Stream* TorchDevice::StreamOf(StreamHandle handle) {
  if (!gpu_ || !handle) return nullptr;
  const MutexLock lock(mutex_);
  std::unique_ptr<Stream>& stream = streams_[*handle];
  // NOLINTNEXTLINE(performance-no-int-to-ptr): Python has no other way to pass a pointer.
  if (!stream) stream = gpu_->BorrowStream(reinterpret_cast<void*>(*handle));
  return stream.get();
}

}  // namespace paramd::python
