#include "python/native/attempt_binding.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/native/tensors.h"
#include "python/native/waiting.h"

namespace paramd::python {
namespace {

using client::Job;
using nb::literals::operator""_a;  // NOLINT(misc-unused-using-decls): it misses literals.
using Met = v1::CoordinatorMessage::Met;

template <typename Repeated>
auto ListOf(const Repeated& values) {
  return std::vector(values.begin(), values.end());
}

Met CloseSums(Job& job, double order, const std::vector<Edit>& measured, bool may_be_alone,
              bool updates, std::vector<TensorId> offers) {
  client::SumsQuery query{
      .may_be_alone = may_be_alone, .updates = updates, .offers = std::move(offers)};
  query.norms.set_order(order);
  for (v1::GradientEdit& edit : EditsOf(measured)) *query.norms.add_of() = std::move(edit);
  return Blocking([&] { return job.CloseSums(query); });
}

void ReadAttempt(Job& job, const std::vector<PartArray>& parts) {
  const std::vector<client::TensorData> into = Borrow(job.spec(), parts);
  Blocking([&] { return job.ReadAttempt(into); });
}

void Patch(Job& job, const PartArray& values) {
  const client::TensorData weight = Borrow(job.spec(), {values}).front();
  Blocking([&] { return job.Patch(weight); });
}

void SendUpdate(Job& job, const PartArray& values) {
  const client::TensorData draft = Borrow(job.spec(), {values}).front();
  Blocking([&] { return job.SendUpdate(draft); });
}

void Reopen(Job& job, const std::vector<Edit>& edits) {
  Blocking([&] { return job.Reopen(EditsOf(edits)); });
}

}  // namespace

std::vector<v1::GradientEdit> EditsOf(const std::vector<Edit>& edits) {
  std::vector<v1::GradientEdit> messages;
  for (const auto& [tensor, drops, low, high, scale] : edits) {
    v1::GradientEdit& edit = messages.emplace_back();
    edit.set_tensor(tensor);
    edit.set_drops(drops);
    edit.set_low(static_cast<float>(low));
    edit.set_high(static_cast<float>(high));
    edit.set_scale(scale);
  }
  return messages;
}

void BindAttempt(nb::module_& module, nb::class_<Job>& job) {
  nb::class_<Met>(module, "Met")
      .def_prop_ro("items", &Met::items)
      .def_prop_ro("tensors", [](const Met& met) { return ListOf(met.tensors()); })
      .def_prop_ro("norms", [](const Met& met) { return ListOf(met.norms()); })
      .def_prop_ro("state_bytes", [](const Met& met) { return ListOf(met.state_bytes()); })
      .def_prop_ro("accepted_offers", [](const Met& met) { return ListOf(met.accepted_offers()); });

  job.def("count_items", &Job::CountItems, "items"_a)
      .def("close_sums", &CloseSums, "order"_a, "measured"_a, "may_be_alone"_a, "updates"_a,
           "offers"_a)
      // `into` must not be converted, or the values would land in a temporary.
      .def("read_attempt", &ReadAttempt, "into"_a.noconvert())
      .def("reopen", &Reopen, "edits"_a)
      .def("patch", &Patch, "values"_a)
      .def("send_update", &SendUpdate, "draft"_a)
      .def(
          "commit_patches",
          [](Job& self, bool lends) { Blocking([&] { return self.CommitPatches(lends); }); },
          "lends"_a)
      .def("grow",
           [](Job& self, const v1::JobSpec& spec) { Blocking([&] { return self.Grow(spec); }); });
}

}  // namespace paramd::python
