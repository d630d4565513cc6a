#include "transport/nccl/turn.h"

#include <list>

#include "core/mutex.h"
#include "core/status.h"

namespace paramd::transport::nccl {
namespace {

// The first in the line has the turn, so that a busy link cannot starve the others.
struct Line {
  Mutex mutex;
  CondVar moved;
  std::list<char> places ABSL_GUARDED_BY(mutex);
};

}  // namespace

absl::StatusOr<Turn> TakeTurn(const Communicator::Watch& watch) {
  static Line& line = *new Line;
  const auto place = [] {
    const MutexLock lock(line.mutex);
    return line.places.emplace(line.places.end());
  }();
  Turn turn(&line, [place](const void* /*line*/) {
    const MutexLock lock(line.mutex);
    line.places.erase(place);
    line.moved.NotifyAll();
  });
  while (true) {
    RETURN_IF_ERROR(watch());
    const MutexLock lock(line.mutex);
    if (place == line.places.begin()) return turn;
    line.moved.WaitFor(line.mutex, std::chrono::milliseconds(50));
  }
}

}  // namespace paramd::transport::nccl
