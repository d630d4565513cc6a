// The threads of a block, as fibers that take turns on the calling thread. A barrier among them
// costs a small part of what it would among real threads. ThreadSanitizer still sees each fiber as
// a thread, and only a Barrier orders them.
#pragma once

#include <array>
#include <functional>

namespace paramd::emulation {

inline constexpr unsigned kFibers = 256;

// Calls `work` on every fiber, and returns when all the calls have. Calls of it must not overlap.
void RunOnFibers(const std::function<void()>& work);

// Returns the number of the calling fiber.
unsigned CurrentFiber();

class Barrier {
 public:
  constexpr explicit Barrier(unsigned fibers) : fibers_(fibers) {}

  // Lets other fibers run until that many have arrived.
  void Wait();

 private:
  unsigned fibers_;
  unsigned arrived_ = 0;
  unsigned round_ = 0;
  // ThreadSanitizer orders by address. Rounds alternate, so that a fiber which leaves one round
  // late is not ordered after those that have reached the next.
  std::array<char, 2> clocks_{};
};

}  // namespace paramd::emulation
