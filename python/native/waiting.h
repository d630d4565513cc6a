// Calling the client library from Python: the GIL, Ctrl-C and errors.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <stdexcept>
#include <type_traits>

#include "absl/status/statusor.h"
#include "client/patience.h"

namespace paramd::python {

namespace nb = nanobind;

// paramd.Error and paramd.StepAborted.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};
struct StepAborted : Error {
  using Error::Error;
};

// Runs Python's signal handlers, and fails if one raises. Waits poll it, so that Ctrl-C ends them.
absl::Status CheckSignals();

// Returns the status that stands for the Python exception now set on this thread.
absl::Status PythonRaised();

// Raises the exception that `status` stands for, if any.
void Check(const absl::Status& status);

// Drops the Python objects that other threads have finished with. Needs the GIL.
void ReleaseFinished();
// Queues the object for ReleaseFinished. Any thread may call it, without the GIL.
void ReleaseLater(std::shared_ptr<void> object);

// A reference to a Python object that any thread may copy and drop without the GIL.
template <typename Object>
std::shared_ptr<Object> KeepAlive(const Object& object) {
  return {new Object(object), [](Object* held) { ReleaseLater(std::shared_ptr<Object>(held)); }};
}

// Runs `call` without the GIL, and returns its value or raises its error.
template <typename Call>
auto Blocking(const Call& call) {
  auto result = [&] {
    const nb::gil_scoped_release unlocked;
    return call();
  }();
  if constexpr (std::is_same_v<decltype(result), absl::Status>) {
    Check(result);
  } else {
    Check(result.status());
    return *std::move(result);
  }
}

}  // namespace paramd::python
