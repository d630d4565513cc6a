#include "server/shard/update.h"

#include "core/dtype.h"

namespace paramd::server {
namespace {

kernels::UpdateRule RuleFor(v1::Optimizer optimizer, const v1::Group& group, std::uint64_t step,
                            double gradient_scale) {
  if (optimizer == v1::ADAM) {
    return kernels::AdamRule({.lr = group.lr(),
                              .beta1 = group.beta1(),
                              .beta2 = group.beta2(),
                              .eps = group.eps(),
                              .weight_decay = group.weight_decay(),
                              .decoupled_decay = group.decoupled_decay()},
                             step, gradient_scale);
  }
  if (optimizer == v1::LION) {
    return kernels::LionRule({.lr = group.lr(),
                              .beta1 = group.beta1(),
                              .beta2 = group.beta2(),
                              .weight_decay = group.weight_decay()},
                             gradient_scale);
  }
  if (optimizer == v1::ADAGRAD) {
    return kernels::AdagradRule({.lr = group.lr(),
                                 .lr_decay = group.lr_decay(),
                                 .eps = group.eps(),
                                 .weight_decay = group.weight_decay()},
                                step, gradient_scale);
  }
  return kernels::SgdRule({.lr = group.lr(),
                           .momentum = group.momentum(),
                           .weight_decay = group.weight_decay(),
                           .nesterov = group.nesterov()},
                          gradient_scale);
}

}  // namespace

kernels::UpdateSegment PlanUpdate(const JobMemory& memory, std::size_t piece,
                                  const v1::Command::Apply& apply, int position) {
  const v1::TensorSpec& tensor = memory.TensorAt(piece);
  const v1::Optimizer optimizer = memory.spec().optimizer();
  const int moments = MomentCount(memory.spec(), tensor);
  const double scale = apply.tensor_scales().empty() ? 1 : apply.tensor_scales(position);
  const Extent whole = memory.Whole(piece);
  const auto floats = [&](v1::Part part) {
    return memory.Array(whole, part).KernelArgument<float>();
  };
  return {.rule = RuleFor(optimizer, apply.groups(static_cast<int>(tensor.group())),
                          apply.tensor_steps(position), apply.gradient_scale() * scale),
          .gradient = floats(v1::GRADIENT),
          .master = floats(v1::MASTER),
          .first_moment = moments >= 1 ? floats(v1::FIRST_MOMENT) : nullptr,
          .second_moment = moments >= 2 ? floats(v1::SECOND_MOMENT) : nullptr,
          .weight = memory.Array(whole, v1::WEIGHT).KernelArgument(),
          .weight_type = KernelType(tensor.dtype()),
          .count = whole.count,
          .marks = memory.MarksOf(piece)};
}

}  // namespace paramd::server
