// Small builders for specs and tensor memory.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/view.h"
#include "paramd/v1/job.pb.h"

namespace paramd::test {

struct TensorPlan {
  std::int64_t elements;
  bool trainable = true;
  v1::DType dtype = v1::F32;
};

// The tensors are named t0, t1 and so on.
inline v1::JobSpec MakeSpec(const std::vector<TensorPlan>& plans,
                            v1::Optimizer optimizer = v1::SGD) {
  v1::JobSpec spec;
  spec.set_optimizer(optimizer);
  spec.set_group_count(1);
  for (const TensorPlan& plan : plans) {
    const std::string index = std::to_string(spec.tensors_size());
    v1::TensorSpec& tensor = *spec.add_tensors();
    tensor.set_name("t" + index);
    tensor.add_shape(plan.elements);
    tensor.set_dtype(plan.dtype);
    tensor.set_trainable(plan.trainable);
  }
  return spec;
}

inline v1::Group Rate(double lr) {
  v1::Group group;
  group.set_lr(lr);
  return group;
}

template <typename T = float>
Buffer Share(std::vector<T> values) {
  const auto owner = std::make_shared<std::vector<T>>(std::move(values));
  return {View::OfHost(std::span(*owner)), owner};
}

inline std::vector<float> Floats(const Buffer& buffer) {
  const auto* first = buffer.view.KernelArgument<const float>();
  return {first, first + (buffer.view.size() / sizeof(float))};
}

// Whole numbers that differ from their neighbours, so that sums are exact and a misplaced element
// shows: `factor` times 1, 2, ... 1009, 1, 2, ...
inline std::vector<float> Ramp(std::size_t count, float factor = 1) {
  std::vector<float> values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = factor * static_cast<float>(1 + (i % 1009));
  return values;
}

}  // namespace paramd::test
