// What a daemon's node keeps when the daemon dies, and how a daemon dies in mid-update.
#pragma once

#include <functional>
#include <memory>

#include "core/device.h"
#include "server/keeper/keeper.h"

namespace paramd::simulation {

// Stands in for the keeper's process.
class NodeMemory final : public server::Keeper {
 public:
  void Hold(std::uint64_t id, std::vector<int> fds) override;
  void Release(std::uint64_t id) override { memory_.erase(id); }
  absl::Status status() override { return absl::OkStatus(); }

  // Returns what a successor inherits.
  server::KeptMemory Inherit() const;

  // Keeps the memory as it is now. A simulated process runs to the end of its action even if it has
  // been killed, and what it writes from now on must not count.
  void Freeze();

 private:
  server::KeptMemory memory_;
};

// Decides about each update whether the daemon dies in it.
struct Tearing {
  // Returns how many of the segments are begun, or 0 if the daemon lives.
  std::function<std::size_t(std::size_t segments)> draw;
  // Called while the last of those has new values, but is not yet marked as updated.
  std::function<void()> die;
  bool forgets_journal = false;  // The dying daemon leaves no marks.
};

// The host, with one thread. Each segment of an update must fit in one tile.
std::shared_ptr<Device> NewTearingDevice(Tearing tearing);

}  // namespace paramd::simulation
