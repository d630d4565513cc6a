#include "python/native/waiting.h"

#include <string>
#include <vector>

#include "client/fork_guard.h"
#include "core/mutex.h"

namespace paramd::python {
namespace {

struct Finished {
  Mutex mutex;
  std::vector<std::shared_ptr<void>> objects ABSL_GUARDED_BY(mutex);
};

// The list is never destroyed, since its objects cannot be dropped once the interpreter has gone.
Finished& TheFinished() {
  static auto* const kFinished = new Finished;
  return *kFinished;
}

}  // namespace

absl::Status PythonRaised() { return absl::CancelledError("interrupted"); }

absl::Status CheckSignals() {
  const nb::gil_scoped_acquire locked;
  ReleaseFinished();
  return PyErr_Occurred() == nullptr && PyErr_CheckSignals() == 0 ? absl::OkStatus()
                                                                  : PythonRaised();
}

void Check(const absl::Status& status) {
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  ReleaseFinished();
  if (status.ok()) return;
  if (absl::IsAborted(status)) throw StepAborted(std::string(status.message()));
  throw Error(std::string(status.message()));
}

void ReleaseFinished() {
  // After a fork, the lock may be held by a thread that no longer exists.
  if (!client::CheckNotForked().ok()) return;
  Finished& finished = TheFinished();
  std::vector<std::shared_ptr<void>> objects;  // These are dropped after the lock is released.
  const MutexLock lock(finished.mutex);
  objects.swap(finished.objects);
}

void ReleaseLater(std::shared_ptr<void> object) {
  if (!client::CheckNotForked().ok()) return;
  Finished& finished = TheFinished();
  const MutexLock lock(finished.mutex);
  finished.objects.push_back(std::move(object));
}

}  // namespace paramd::python
