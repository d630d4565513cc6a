// Coroutines for the coordinator's operations, so that one that spans several messages reads from
// top to bottom. They have no thread and no scheduler: their owner polls them after each event.
#pragma once

#include <coroutine>
#include <exception>
#include <functional>
#include <utility>

#include "absl/status/status.h"

#define CO_RETURN_IF_ERROR(expression)                \
  do {                                                \
    const absl::Status paramd_status = (expression);  \
    if (!paramd_status.ok()) co_return paramd_status; \
  } while (false)

namespace paramd::server {

// NOLINTBEGIN(readability-identifier-naming): the language fixes these names.

// A coroutine that ends with a status. It starts when first polled or awaited, and destroying it
// abandons it wherever it waits.
class [[nodiscard]] Task {
 public:
  struct promise_type;
  using Handle = std::coroutine_handle<promise_type>;

  struct promise_type {
    // This keeps the type from being an aggregate, which would be initialised from the coroutine's
    // arguments.
    promise_type() = default;

    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    static std::suspend_always initial_suspend() { return {}; }
    static std::suspend_always final_suspend() noexcept { return {}; }
    static void unhandled_exception() { std::terminate(); }
    void return_value(absl::Status status) { result = std::move(status); }

    std::function<bool()> can_resume;
    absl::Status result;
  };

  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Task& operator=(Task&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Task() {
    if (handle_) handle_.destroy();
  }

  // Runs the coroutine until it has to wait. Returns true once it has ended.
  bool Poll() {
    std::function<bool()>& can_resume = handle_.promise().can_resume;
    while (!handle_.done() && (!can_resume || can_resume())) {
      can_resume = nullptr;
      handle_.resume();
    }
    return handle_.done();
  }

  const absl::Status& result() const { return handle_.promise().result; }

  bool await_ready() { return Poll(); }
  void await_suspend(Handle parent) {
    parent.promise().can_resume = [this] { return Poll(); };
  }
  absl::Status await_resume() const { return result(); }

 private:
  explicit Task(Handle handle) : handle_(handle) {}

  Handle handle_;
};

// `co_await Until(condition)` goes on at the first poll that finds the condition true.
template <typename Condition>
class Until {
 public:
  explicit Until(Condition condition) : condition_(condition) {}

  bool await_ready() const { return condition_(); }
  void await_suspend(Task::Handle task) const { task.promise().can_resume = condition_; }
  void await_resume() const {}

 private:
  Condition condition_;
};

// NOLINTEND(readability-identifier-naming)

inline Task Nothing() { co_return absl::OkStatus(); }

}  // namespace paramd::server
