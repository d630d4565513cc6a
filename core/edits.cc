#include "core/edits.h"

#include <algorithm>

#include "core/status.h"

namespace paramd {

absl::Status ValidateEdits(const v1::JobSpec& spec, const GradientEdits& edits) {
  for (const v1::GradientEdit& edit : edits) {
    RETURN_IF_ERROR(PartDType(spec, edit.tensor(), v1::GRADIENT).status());
  }
  const bool is_ascending = std::ranges::adjacent_find(edits, std::greater_equal(),
                                                       &v1::GradientEdit::tensor) == edits.end();
  return is_ascending ? absl::OkStatus() : InvalidArgument("the edits are not in ascending order");
}

v1::GradientEdit EditOf(const GradientEdits& edits, TensorId tensor) {
  const auto found = std::ranges::lower_bound(edits, tensor, {}, &v1::GradientEdit::tensor);
  if (found != edits.end() && found->tensor() == tensor) return *found;
  v1::GradientEdit nothing;
  nothing.set_tensor(tensor);
  nothing.set_low(kernels::Clamp().low);
  nothing.set_high(kernels::Clamp().high);
  nothing.set_scale(1);
  return nothing;
}

}  // namespace paramd
