// A trainer that does no arithmetic, so that many fit on one machine. After each step it appends a
// JSON line to its report, and at the end it waits for its input to close.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

#include "client/job.h"
#include "core/status.h"

namespace paramd::bench {
namespace {

constexpr TensorId kTensors = 64;
constexpr std::size_t kElements = 4096;

Buffer Filled(float value) {
  const auto values = std::make_shared<std::vector<float>>(kElements, value);
  return {View::OfHost(std::span(*values)), values};
}

// With gradients of -1 and SGD at rate 1, every weight counts the steps.
absl::Status Step(client::Job& job, const Buffer& gradient) {
  for (TensorId tensor = 0; tensor < kTensors; ++tensor) {
    ASSIGN_OR_RETURN(const Buffer weight, job.Fetch(tensor));
    const std::span values(weight.view.KernelArgument<const float>(), kElements);
    if (std::ranges::count(values, static_cast<float>(job.step())) != std::ssize(values)) {
      return DataLoss("tensor ", tensor, " is wrong at step ", job.step());
    }
    RETURN_IF_ERROR(job.Scatter(tensor, v1::F32, gradient));
  }
  v1::Group sgd;
  sgd.set_lr(1);
  return job.Step({.groups = {sgd}}).status();
}

absl::Status Train(const client::JobOptions& options, std::uint64_t steps, std::ostream& report) {
  v1::JobSpec spec;
  spec.set_optimizer(v1::SGD);
  spec.set_group_count(1);
  client::Contents zeros;
  for (TensorId id = 0; id < kTensors; ++id) {
    v1::TensorSpec& tensor = *spec.add_tensors();
    tensor.set_name(std::to_string(id));
    tensor.add_shape(kElements);
    tensor.set_dtype(v1::F32);
    tensor.set_trainable(true);
    zeros.tensors.push_back({.tensor = id, .memory = Filled(0)});
  }
  ASSIGN_OR_RETURN(const auto job, client::Job::Attach(options, spec, zeros));
  const Buffer gradient = Filled(-1);
  while (job->step() < steps) {
    RETURN_IF_ERROR(Step(*job, gradient));
    const std::chrono::duration<double> end = std::chrono::steady_clock::now().time_since_epoch();
    report << nlohmann::json{{"end", end.count()}} << '\n' << std::flush;
  }
  std::cin.ignore(std::numeric_limits<std::streamsize>::max());
  return absl::OkStatus();
}

}  // namespace
}  // namespace paramd::bench

// NOLINTNEXTLINE(bugprone-exception-escape): CLI11 throws elsewhere only for a misdescribed flag.
int main(int argc, char** argv) {
  paramd::client::JobOptions options{.name = "bench"};
  std::uint64_t steps = 0;
  std::string path;
  CLI::App app("Trains 64 tensors of 4,096 elements, and checks every weight in every step.");
  app.add_option("--address", options.address)->envname("PARAMD_ADDRESS")->required();
  app.add_option("--rank", options.rank)->envname("RANK");
  app.add_option("--world-size", options.world_size)->envname("WORLD_SIZE");
  app.add_option("--transport", options.transport);
  app.add_option("--steps", steps)->required();
  app.add_option("--report", path)->required();
  CLI11_PARSE(app, argc, argv);
  std::ofstream report(path, std::ios::app);
  const absl::Status status = paramd::bench::Train(options, steps, report);
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
