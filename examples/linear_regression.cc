// A whole trainer in C++: fits y = w.x + b through a paramd cluster.
//
//   paramd --data-dir /tmp/paramd &
//   linear_regression 127.0.0.1:7070 [JOB [RANK WORLD_SIZE]]
#include <iostream>
#include <memory>
#include <numeric>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "client/job.h"
#include "core/status.h"

namespace {

namespace v1 = paramd::v1;
using paramd::Buffer;
using paramd::client::Job;
using paramd::client::JobOptions;

constexpr std::size_t kFeatures = 32;
constexpr std::size_t kBatch = 64;
constexpr std::uint64_t kSteps = 200;
constexpr paramd::TensorId kWeight = 0;
constexpr paramd::TensorId kBias = 1;

// The library reads memory in the background, so it takes a share in its ownership.
Buffer Share(std::vector<float> values) {
  const auto owner = std::make_shared<std::vector<float>>(std::move(values));
  return {paramd::View::OfHost(std::span(*owner)), owner};
}

v1::JobSpec Model() {
  v1::JobSpec spec;
  spec.set_optimizer(v1::SGD_MOMENTUM);
  spec.set_group_count(1);
  for (const auto& [name, size] : {std::pair("weight", kFeatures), std::pair("bias", 1UL)}) {
    v1::TensorSpec& tensor = *spec.add_tensors();
    tensor.set_name(name);
    tensor.add_shape(static_cast<std::int64_t>(size));
    tensor.set_dtype(v1::F32);
    tensor.set_trainable(true);
  }
  return spec;
}

// Scatters the gradient of one batch's summed squared error, and returns the mean error.
absl::StatusOr<float> Backward(Job& job, std::mt19937& random) {
  ASSIGN_OR_RETURN(const Buffer weight, job.Fetch(kWeight));
  ASSIGN_OR_RETURN(const Buffer bias, job.Fetch(kBias));
  const std::span<const float> w(weight.view.KernelArgument<const float>(), kFeatures);
  const float b = bias.view.KernelArgument<const float>()[0];

  std::normal_distribution<float> normal;
  std::vector<float> x(kFeatures);
  std::vector<float> weight_gradient(kFeatures);
  float bias_gradient = 0;
  float loss = 0;
  for (std::size_t row = 0; row < kBatch; ++row) {
    for (float& value : x) value = normal(random);
    const float truth = (0.5F * std::accumulate(x.begin(), x.end(), 0.0F)) + 3;
    const float error = std::inner_product(x.begin(), x.end(), w.begin(), b) - truth;
    for (std::size_t i = 0; i < kFeatures; ++i) weight_gradient[i] += 2 * error * x[i];
    bias_gradient += 2 * error;
    loss += error * error;
  }
  RETURN_IF_ERROR(job.Scatter(kWeight, v1::F32, Share(std::move(weight_gradient))));
  RETURN_IF_ERROR(job.Scatter(kBias, v1::F32, Share({bias_gradient})));
  return loss / kBatch;
}

absl::Status Train(const JobOptions& options) {
  const paramd::client::Contents zeros{
      .tensors = {{.tensor = kWeight, .memory = Share(std::vector<float>(kFeatures))},
                  {.tensor = kBias, .memory = Share({0})}}};
  ASSIGN_OR_RETURN(const std::unique_ptr<Job> job, Job::Attach(options, Model(), zeros));

  v1::Group sgd;
  sgd.set_lr(0.02);
  sgd.set_momentum(0.8);
  std::mt19937 random(options.rank);
  while (job->step() < kSteps) {
    ASSIGN_OR_RETURN(const float loss, Backward(*job, random));
    ASSIGN_OR_RETURN(const v1::StepOutcome outcome, job->Step({.groups = {sgd}, .items = kBatch}));
    if (outcome.step() == 1 || outcome.step() % 50 == 0) {
      std::cout << "step " << outcome.step() << " loss " << loss << '\n';
    }
  }
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> args(argv + 1, argv + argc);
  JobOptions options{.name = args.size() > 1 ? args[1] : "linear-regression"};
  const bool has_ranks = args.size() == 4 && absl::SimpleAtoi(args[2], &options.rank) &&
                         absl::SimpleAtoi(args[3], &options.world_size);
  if (args.empty() || (args.size() > 2 && !has_ranks)) {
    std::cerr << "usage: linear_regression HOST:PORT [JOB [RANK WORLD_SIZE]]\n";
    return 2;
  }
  options.address = args[0];
  const absl::Status status = Train(options);
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
