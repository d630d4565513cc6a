// A model of Connection::Write in client/connection.cc.
#include "tests/cc/simulation/programs.h"

namespace paramd::simulation {
namespace {

using namespace std::chrono_literals;

class Writer final : public Client {
 public:
  Writer(World& world, std::string name) : Client(world, std::move(name), /*trains=*/false) {}

 private:
  Task Work() override {
    v1::TrainerMessage request;
    request.mutable_begin_write()->set_model_fingerprint(std::to_string(world_.dice.Bits()));
    CO_RETURN_IF_ERROR(co_await session().Call(request));
    const v1::Stamp stamp = view().stamp();
    CO_RETURN_IF_ERROR(co_await Sleep(0ms, 100ms));
    const TensorId count = world_.dice.OneIn(2) ? kTrainableTensors : kTensors;
    Task write = router().Write(stamp, WeightsToWrite(stamp), count);
    CO_RETURN_IF_ERROR(co_await write);
    if (world_.Mishap(6)) co_return absl::CancelledError("it was interrupted");
    request.mutable_end_write()->set_frozen_unchanged(count == kTrainableTensors);
    co_return co_await session().Call(request);
  }
};

}  // namespace

std::unique_ptr<Client> NewWriter(World& world, std::string name) {
  return std::make_unique<Writer>(world, std::move(name));
}

}  // namespace paramd::simulation
