// A job's calls on the sums and the drafts of its open attempt.
#pragma once

#include <nanobind/nanobind.h>

#include <tuple>
#include <vector>

#include "client/job.h"

namespace paramd::python {

// The fields of a GradientEdit, in their order.
using Edit = std::tuple<TensorId, bool, double, double, double>;

std::vector<v1::GradientEdit> EditsOf(const std::vector<Edit>& edits);

void BindAttempt(nanobind::module_& module, nanobind::class_<client::Job>& job);

}  // namespace paramd::python
