#include "tests/cc/emulation/fibers.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cstddef>

#include "tests/cc/emulation/gpus.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

// Fibers share the scheduler's state with nothing that ThreadSanitizer would count as an order.
#define UNWATCHED __attribute__((no_sanitize("thread")))

namespace paramd::emulation {
namespace {

constexpr std::size_t kStackBytes = 128 << 10;
constexpr std::size_t kGuardBytes = 64 << 10;
constexpr unsigned kCaller = kFibers;

struct Fiber {
  ucontext_t context;
  const void* stack;
  std::size_t stack_bytes;
  void* tsan_fiber;
};

std::array<Fiber, kFibers + 1> fibers;  // The last is the caller of RunOnFibers.
unsigned current = kCaller;
const std::function<void()>* current_work = nullptr;
unsigned runs = 0;
unsigned unfinished = 0;

// What precedes Release happens before what follows a later Acquire of the same address.
#ifdef __SANITIZE_THREAD__
void Release(void* address) { __tsan_release(address); }
void Acquire(void* address) { __tsan_acquire(address); }
#else
void Release(void* /*address*/) {}
void Acquire(void* /*address*/) {}
#endif

UNWATCHED void SwitchTo(unsigned next) {
  Fiber& from = fibers[current];
  const Fiber& to = fibers[next];
  current = next;
#ifdef __SANITIZE_THREAD__
  __tsan_switch_to_fiber(to.tsan_fiber, __tsan_switch_to_fiber_no_sync);
#endif
#ifdef __SANITIZE_ADDRESS__
  void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
#endif
  swapcontext(&from.context, &to.context);
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
#endif
}

UNWATCHED void Yield() { SwitchTo((current + 1) % kFibers); }

[[noreturn]] UNWATCHED void Serve() {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
#endif
  while (true) {
    const unsigned run = runs;
    Acquire(&runs);
    (*current_work)();
    Release(&unfinished);
    if (--unfinished == 0) SwitchTo(kCaller);
    while (runs == run) Yield();
  }
}

void Create(Fiber& fiber) {
  auto* const guard = static_cast<std::byte*>(
      mmap(nullptr, kGuardBytes + kStackBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (guard == MAP_FAILED ||
      mprotect(guard + kGuardBytes, kStackBytes, PROT_READ | PROT_WRITE) != 0) {
    Die("the host is out of memory");
  }
  getcontext(&fiber.context);
  fiber.context.uc_stack = {.ss_sp = guard + kGuardBytes, .ss_size = kStackBytes};
  makecontext(&fiber.context, Serve, 0);
  fiber.stack = guard + kGuardBytes;
  fiber.stack_bytes = kStackBytes;
#ifdef __SANITIZE_THREAD__
  fiber.tsan_fiber = __tsan_create_fiber(0);
#endif
}

// Tells the sanitizers' part of SwitchTo how to return to the calling thread.
void Describe([[maybe_unused]] Fiber& caller) {
#ifdef __SANITIZE_THREAD__
  caller.tsan_fiber = __tsan_get_current_fiber();
#endif
#ifdef __SANITIZE_ADDRESS__
  // A switch that never happens is the way to ask for the current stack.
  void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, nullptr, 0);
  __sanitizer_finish_switch_fiber(fake_stack, &caller.stack, &caller.stack_bytes);
#endif
}

}  // namespace

UNWATCHED void RunOnFibers(const std::function<void()>& work) {
  if (runs++ == 0) {
    for (unsigned index = 0; index < kFibers; ++index) Create(fibers[index]);
  }
  Describe(fibers[kCaller]);
  current_work = &work;
  unfinished = kFibers;
  Release(&runs);
  SwitchTo(0);
  Acquire(&unfinished);
}

UNWATCHED unsigned CurrentFiber() { return current; }

UNWATCHED void Barrier::Wait() {
  const unsigned round = round_;
  Release(&clocks_[round % 2]);
  if (++arrived_ == fibers_) {
    arrived_ = 0;
    ++round_;
  }
  while (round_ == round) Yield();
  Acquire(&clocks_[round % 2]);
}

}  // namespace paramd::emulation
