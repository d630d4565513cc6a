// Times one optimizer step of a shard: norm, clip, AdamW and the cast to bf16.
// bench/optimizer_peer.py does the same work on the same numbers, and prints the same report.
#include "kernels/cpu/optimizer.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <nlohmann/json.hpp>
#include <vector>

#include "kernels/reference/floats.h"

namespace paramd::kernels {
namespace {

constexpr AdamOptions kAdamW{.lr = 1e-2,
                             .beta1 = 0.9,
                             .beta2 = 0.999,
                             .eps = 1e-8,
                             .weight_decay = 0.01,
                             .decoupled_decay = true};
constexpr double kMaxNorm = 1;
constexpr std::size_t kPeriod = 1024;  // Of the weights and the gradients.

// Zeroed and aligned as torch's tensors are, from the same allocator.
template <typename T>
auto Allocate(std::size_t count) {
  std::unique_ptr<T, decltype(&std::free)> array(
      static_cast<T*>(std::aligned_alloc(64, count * sizeof(T))), &std::free);
  if (array == nullptr) throw std::bad_alloc();
  std::fill_n(array.get(), count, T{});
  return array;
}

void FillWithRamps(float* values, std::size_t count, float first, float last) {
  for (std::size_t i = 0; i < count; ++i) {
    values[i] = first + (last - first) * static_cast<float>(i % kPeriod) / (kPeriod - 1);
  }
}

nlohmann::json Measure(std::size_t count, int threads, int steps) {
  const auto gradient = Allocate<float>(count);
  const auto master = Allocate<float>(count);
  const auto first_moment = Allocate<float>(count);
  const auto second_moment = Allocate<float>(count);
  const auto weight = Allocate<std::uint16_t>(count);
  FillWithRamps(master.get(), count, -1, 1);
  FillWithRamps(gradient.get(), count, 0.01F, -0.02F);

  cpu::ThreadPool pool(threads);
  const NormSegment gradients{gradient.get(), count};
  std::vector<double> workspace(cpu::SumSquaresWorkspace({&gradients, 1}));
  std::vector<double> seconds;
  for (int step = 1; step <= steps; ++step) {
    const auto start = std::chrono::steady_clock::now();
    const double norm = std::sqrt(cpu::SumSquares({&gradients, 1}, workspace, pool));
    const UpdateSegment update{AdamRule(kAdamW, step, std::min(1.0, kMaxNorm / (norm + 1e-6))),
                               gradient.get(),
                               master.get(),
                               first_moment.get(),
                               second_moment.get(),
                               weight.get(),
                               FloatType::kBF16,
                               count};
    cpu::Update({&update, 1}, pool);
    seconds.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }

  std::vector<float> last_weights;
  for (std::size_t i = count - kPeriod; i < count; ++i) {
    last_weights.push_back(reference::Load(weight.get(), FloatType::kBF16, i));
  }
  return {{"seconds", seconds},
          {"last_weights", last_weights},
          {"last_first_moment", first_moment.get()[count - 1]}};
}

}  // namespace
}  // namespace paramd::kernels

int main(int argc, char** argv) try {
  int mebi_elements = 128;
  int threads = 2;
  int steps = 10;
  CLI::App app("Times norm, clip, AdamW and the cast to bf16, and prints JSON.");
  app.add_option("--mebi-elements", mebi_elements)->check(CLI::PositiveNumber);
  app.add_option("--threads", threads)->check(CLI::PositiveNumber);
  app.add_option("--steps", steps)->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);
  std::cout << paramd::kernels::Measure(static_cast<std::size_t>(mebi_elements) << 20, threads,
                                        steps)
            << '\n';
} catch (const std::exception& error) {
  std::cerr << "optimizer_bench: " << error.what() << '\n';
  return 1;
}
