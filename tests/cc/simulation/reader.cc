// A client without an optimizer: a model of client/fetcher.cc, and of a read under a hold.
#include "tests/cc/simulation/programs.h"

namespace paramd::simulation {
namespace {

using namespace std::chrono_literals;

class Reader final : public Client {
 public:
  Reader(World& world, std::string name, std::uint64_t& reads)
      : Client(world, std::move(name), /*trains=*/false), reads_(reads) {}

 private:
  Task Work() override {
    while (!leaving()) {
      Task read = world_.dice.OneIn(4) ? ReadWhileHeld() : ReadAndConfirm();
      const absl::Status status = co_await read;
      if (absl::IsAborted(status)) {
        world_.journal.Reach("outdated read");
      } else if (!status.ok()) {
        co_return status;
      }
      CO_RETURN_IF_ERROR(co_await Sleep(0ms, 500ms));
    }
    co_return absl::OkStatus();
  }

  Task ReadAndConfirm() {
    CO_RETURN_IF_ERROR(co_await session().AwaitUsable());
    const v1::Stamp stamp = view().stamp();
    CO_RETURN_IF_ERROR(co_await router().Gather(stamp));
    CO_RETURN_IF_ERROR(co_await router().Gather(stamp, /*in_place=*/true));
    Accept("confirmed read", stamp);
    co_return absl::OkStatus();
  }

  Task ReadWhileHeld() {
    v1::TrainerMessage request;
    request.mutable_hold();
    CO_RETURN_IF_ERROR(co_await session().Call(request));
    const v1::Stamp stamp = view().stamp();
    const absl::Status gathered = co_await router().Gather(stamp);
    // Only the answer proves that the hold lasted.
    request.mutable_release()->set_nothing_written(true);
    CO_RETURN_IF_ERROR(co_await session().Call(request));
    CO_RETURN_IF_ERROR(session().ended());
    world_.journal.Expect(Invariant::kTrueReads, gathered.ok(), "under a hold, ",
                          gathered.message());
    Accept("held read", stamp);
    co_return absl::OkStatus();
  }

  void Accept(const char* path, const v1::Stamp& stamp) {
    ++reads_;
    world_.journal.Reach(path);
    world_.referee.CheckRead(stamp, router().gathered());
  }

  std::uint64_t& reads_;
};

}  // namespace

std::unique_ptr<Client> NewReader(World& world, std::string name, std::uint64_t& reads) {
  return std::make_unique<Reader>(world, std::move(name), reads);
}

}  // namespace paramd::simulation
