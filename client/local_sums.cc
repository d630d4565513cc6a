#include "client/local_sums.h"

#include <utility>

#include "core/dtype.h"
#include "core/status.h"

namespace paramd::client {

LocalSums::LocalSums(std::shared_ptr<Device> device, std::size_t capacity_bytes,
                     std::size_t backlog_bytes)
    : device_(std::move(device)),
      capacity_bytes_(capacity_bytes),
      backlog_bytes_(backlog_bytes),
      free_bytes_(capacity_bytes) {}

LocalSums::~LocalSums() { ReleaseAddends(0).IgnoreError(); }

absl::StatusOr<std::optional<TensorData>> LocalSums::Add(TensorData gradient, Stream* stream) {
  const View values = gradient.memory.view;
  if (capacity_bytes_ == 0 || values.size() == 0 || values.device() != device_->id()) {
    return gradient;
  }
  Sum& sum = sums_[gradient.tensor];
  ++sum.seen;
  const std::size_t count = values.size() / SizeOf(gradient.dtype);
  const std::size_t sum_bytes = count * sizeof(float);
  // Summing pays only if it sends less. Two 16-bit gradients are no larger than their fp32 sum.
  const bool pays = sum.expected * values.size() > sum_bytes;
  const bool is_first = sum.seen == 1 && pays && Provide(sum, sum_bytes);
  if (!is_first && !sum.is_unsent) return gradient;

  if (stream == nullptr && !own_stream_) own_stream_ = device_->NewStream();
  Stream& adding = stream != nullptr ? *stream : *own_stream_;
  adding.WaitFor(sum.ready);
  adding.Accumulate({{values.KernelArgument(), KernelType(gradient.dtype),
                      sum.memory.view.KernelArgument<float>(), count, is_first}});
  sum.ready = adding.Record();
  sum.is_unsent = sum.seen < sum.expected;
  addends_.push_back({std::move(gradient.memory), sum.ready});
  addend_bytes_ += values.size();
  RETURN_IF_ERROR(ReleaseAddends(stream != nullptr ? backlog_bytes_ : 0));
  if (sum.is_unsent) return std::nullopt;
  return TensorData{gradient.tensor, v1::WEIGHT, v1::F32, sum.memory};
}

absl::Status LocalSums::ReleaseAddends(std::size_t bytes) {
  while (!addends_.empty() && (addend_bytes_ > bytes || addends_.front().added.Reached())) {
    RETURN_IF_ERROR(addends_.front().added.Wait());
    addend_bytes_ -= addends_.front().memory.view.size();
    addends_.pop_front();
  }
  return absl::OkStatus();
}

bool LocalSums::Provide(Sum& sum, std::size_t bytes) {
  if (sum.memory.owner) return sum.memory.owner.use_count() == 1;
  if (bytes > free_bytes_) return false;
  absl::StatusOr<Buffer> memory = device_->Allocate(bytes);
  if (!memory.ok()) {
    free_bytes_ = 0;  // The device is full, so the rest of it is left to the trainer.
    return false;
  }
  free_bytes_ -= bytes;
  sum.memory = *std::move(memory);
  return true;
}

absl::StatusOr<std::vector<TensorData>> LocalSums::TakeRest() {
  RETURN_IF_ERROR(ReleaseAddends(0));
  std::vector<TensorData> rest;
  for (auto& [tensor, sum] : sums_) {
    if (sum.seen > 0) sum.expected = sum.seen;
    if (sum.is_unsent) rest.push_back({tensor, v1::WEIGHT, v1::F32, sum.memory});
  }
  Clear();
  return rest;
}

void LocalSums::Clear() {
  // This limit makes it never wait, since the stream may be stuck.
  ReleaseAddends(addend_bytes_).IgnoreError();
  for (auto& [tensor, sum] : sums_) {
    sum.seen = 0;
    sum.is_unsent = false;
  }
}

}  // namespace paramd::client
