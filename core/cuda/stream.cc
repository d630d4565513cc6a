#include "core/cuda/stream.h"

#include "core/status.h"
#include "kernels/cuda/optimizer.h"

namespace paramd::cuda {
namespace {

class CudaEvent final : public Event::State {
 public:
  // The stream's GPU must be current.
  CudaEvent(std::shared_ptr<Context> context, cudaStream_t stream) : context_(std::move(context)) {
    // Waiters sleep. Spinning would take cores from the trainer's Python and its data loaders.
    context_->Note(
        cudaEventCreateWithFlags(&native_, cudaEventDisableTiming | cudaEventBlockingSync));
    if (native_ != nullptr) context_->Note(cudaEventRecord(native_, stream));
  }

  ~CudaEvent() override {
    const CurrentGpu current = context_->MakeCurrent();
    if (native_ != nullptr) cudaEventDestroy(native_);
  }

  bool Reached() override {
    const CurrentGpu current = context_->MakeCurrent();
    const cudaError_t result = native_ == nullptr ? cudaSuccess : cudaEventQuery(native_);
    if (result == cudaErrorNotReady) return false;
    context_->Note(result);
    return true;
  }

  absl::Status Wait() override {
    const CurrentGpu current = context_->MakeCurrent();
    if (native_ != nullptr) context_->Note(cudaEventSynchronize(native_));
    return context_->failure();
  }

  // Null if the GPU has failed.
  cudaEvent_t native() const { return context_->failure().ok() ? native_ : nullptr; }

 private:
  const std::shared_ptr<Context> context_;
  cudaEvent_t native_ = nullptr;
};

class CudaStream final : public Stream {
 public:
  CudaStream(std::shared_ptr<Context> context, cudaStream_t native, bool owned)
      : context_(std::move(context)), queue_{native, context_->multiprocessors()}, owned_(owned) {}

  ~CudaStream() override {
    if (!owned_) return;
    const CurrentGpu current = context_->MakeCurrent();
    // Errors are ignored: at exit, the runtime may be gone already.
    cudaStreamSynchronize(queue_.stream);
    cudaStreamDestroy(queue_.stream);
  }

  void Copy(View to, View from) override {
    PARAMD_CHECK(to.size() == from.size());
    if (to.size() == 0) return;
    Queue([&] {
      return cudaMemcpyAsync(to.KernelArgument(), from.KernelArgument(), to.size(),
                             cudaMemcpyDefault, queue_.stream);
    });
  }

  void Clear(View memory) override {
    if (memory.size() == 0) return;
    Queue(
        [&] { return cudaMemsetAsync(memory.KernelArgument(), 0, memory.size(), queue_.stream); });
  }

  void Convert(std::vector<kernels::ConvertSegment> segments) override {
    Queue([&] { return kernels::cuda::Convert(segments, queue_); });
  }

  void Accumulate(std::vector<kernels::AccumulateSegment> segments) override {
    Queue([&] { return kernels::cuda::Accumulate(segments, queue_); });
  }

  void Update(std::vector<kernels::UpdateSegment> segments, kernels::Journal journal) override {
    Queue([&] { return kernels::cuda::Update(segments, journal, queue_); });
  }

  void UndoTornTiles(std::vector<kernels::UpdateSegment> segments,
                     kernels::Journal journal) override {
    Queue([&] { return kernels::cuda::UndoTornTiles(segments, journal, queue_); });
  }

  void Rescale(std::vector<kernels::RescaleSegment> segments) override {
    Queue([&] { return kernels::cuda::Rescale(segments, queue_); });
  }

  void Measure(std::vector<kernels::NormSegment> segments, kernels::VectorNorm norm,
               View workspace) override {
    Queue([&] {
      return kernels::cuda::Measure(segments, norm, workspace.KernelArgument<double>(), queue_);
    });
  }

  absl::Status Launch(absl::FunctionRef<absl::Status(void*)> launch) override {
    RETURN_IF_ERROR(context_->failure());
    const CurrentGpu current = context_->MakeCurrent();
    return launch(queue_.stream);
  }

  void WaitFor(Event event) override {
    const auto* on_gpu = dynamic_cast<const CudaEvent*>(event.state());
    if (cudaEvent_t native = on_gpu == nullptr ? nullptr : on_gpu->native()) {
      Queue([&] { return cudaStreamWaitEvent(queue_.stream, native, 0); });
    } else {
      context_->Note(event.Wait());
    }
  }

  Event Record() override {
    const CurrentGpu current = context_->MakeCurrent();
    return Event(std::make_shared<CudaEvent>(context_, queue_.stream));
  }

 private:
  void Queue(absl::FunctionRef<cudaError_t()> call) {
    if (!context_->failure().ok()) return;
    const CurrentGpu current = context_->MakeCurrent();
    context_->Note(call());
  }

  const std::shared_ptr<Context> context_;
  const kernels::cuda::Queue queue_;
  const bool owned_;
};

}  // namespace

std::unique_ptr<Stream> NewStream(std::shared_ptr<Context> context) {
  const CurrentGpu current = context->MakeCurrent();
  cudaStream_t native = nullptr;
  // Creating a stream can fail just because other processes have filled the GPU. The default stream
  // then serves instead, and only overlaps less.
  if (cudaStreamCreateWithFlags(&native, cudaStreamNonBlocking) != cudaSuccess) {
    cudaGetLastError();
    native = nullptr;
  }
  return std::make_unique<CudaStream>(std::move(context), native, /*owned=*/native != nullptr);
}

std::unique_ptr<Stream> BorrowStream(std::shared_ptr<Context> context, cudaStream_t native) {
  return std::make_unique<CudaStream>(std::move(context), native, /*owned=*/false);
}

}  // namespace paramd::cuda
