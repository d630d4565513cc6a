// Times one optimizer step of a shard: norm, clip, AdamW and the cast to bf16, with its journal,
// and beside it a plain copy. bench/optimizer_peer.py does the same work on the same numbers.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "bench/harness.h"
#include "core/placement.h"
#include "core/stager.h"
#include "kernels/reference/floats.h"

namespace paramd::bench {
namespace {

using kernels::FloatType;

constexpr kernels::AdamOptions kAdamW{.lr = 1e-2,
                                      .beta1 = 0.9,
                                      .beta2 = 0.999,
                                      .eps = 1e-8,
                                      .weight_decay = 0.01,
                                      .decoupled_decay = true};
constexpr double kMaxNorm = 1;
// The weights and the gradients repeat after this many elements.
constexpr std::size_t kPeriod = 1024;

struct Options {
  std::string device = "cpu";
  std::size_t mebi_elements = 128;
  int threads = 2;
  int steps = 10;
};

// A real spec makes the arrays lie in memory as they would on a shard.
v1::JobSpec OneTensor(std::size_t count) {
  v1::JobSpec spec;
  spec.set_optimizer(v1::ADAM);
  v1::TensorSpec& tensor = *spec.add_tensors();
  tensor.add_shape(static_cast<std::int64_t>(count));
  tensor.set_dtype(v1::BF16);
  tensor.set_trainable(true);
  return spec;
}

absl::Status FillWithRamps(Device& device, View array, float first, float last) {
  return Stager(&device).Write(array, [&](std::uint64_t /*offset*/, std::span<std::byte> part) {
    auto* const values = reinterpret_cast<float*>(part.data());
    for (std::size_t i = 0; i < part.size() / sizeof(float); ++i) {
      values[i] = first + (last - first) * static_cast<float>(i % kPeriod) / (kPeriod - 1);
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<std::vector<float>> LastPeriod(Stream& stream, View array, FloatType type) {
  std::vector<std::byte> bytes(kPeriod * SizeOf(type));
  RETURN_IF_ERROR(CopyNow(stream, View::OfHost(std::span(bytes)),
                          array.Slice(array.size() - bytes.size(), bytes.size())));
  std::vector<float> values(kPeriod);
  for (std::size_t i = 0; i < kPeriod; ++i) {
    values[i] = kernels::reference::Load(bytes.data(), type, i);
  }
  return values;
}

absl::StatusOr<nlohmann::json> Measure(const Options& options) {
  ASSIGN_OR_RETURN(const auto device, OpenDevice(options.device, options.threads));
  const std::size_t count = options.mebi_elements << 20;
  const Placement placement(OneTensor(count), 1);
  const Piece& piece = placement.pieces().front();
  const auto allocate = [&](std::size_t bytes, bool exportable = false) {
    return device->AllocateArena(bytes, Tier::kDevice, exportable);
  };
  const Footprint& footprint = placement.footprint(0);
  ASSIGN_OR_RETURN(const Arena weights, allocate(footprint.weight_bytes, true));
  ASSIGN_OR_RETURN(const Arena state, allocate(footprint.state_bytes + footprint.sum_bytes));
  ASSIGN_OR_RETURN(const Arena spare, allocate(count * sizeof(float)));
  const std::size_t lane_count = device->JournalLanes(count);
  const std::size_t lane_bytes = lane_count * kernels::kLaneBytes;
  const std::size_t mark_bytes = kernels::CountTiles(count) * sizeof(kernels::TileMark);
  ASSIGN_OR_RETURN(const Arena journal, allocate(lane_bytes + mark_bytes));
  const View marks = journal.memory.view.Slice(lane_bytes, mark_bytes);
  const auto floats = [&](std::uint64_t at) {
    return state.memory.view.Slice(at, count * sizeof(float));
  };
  const View gradient = floats(footprint.state_bytes + piece.gradient_at);
  const View master = floats(piece.master_at);
  const View first_moment = floats(piece.first_moment_at);
  const View second_moment = floats(piece.second_moment_at);
  const View weight = weights.memory.view;
  const View copy = spare.memory.view;
  RETURN_IF_ERROR(FillWithRamps(*device, master, -1, 1));
  RETURN_IF_ERROR(FillWithRamps(*device, gradient, 0.01F, -0.02F));
  const std::vector<kernels::NormSegment> gradients = {{gradient.KernelArgument<float>(), count}};
  ASSIGN_OR_RETURN(const Buffer workspace,
                   device->Allocate(device->MeasureWorkspaceBytes(gradients)));
  const std::unique_ptr<Stream> stream = device->NewStream();

  nlohmann::json report;
  for (int step = 1; step <= options.steps; ++step) {
    double sum_squares = 0;
    const auto norm = [&] {
      stream->Measure(gradients, {}, workspace.view);
      return CopyNow(*stream, View::OfHost(std::span(&sum_squares, 1)),
                     workspace.view.Slice(0, sizeof(double)));
    };
    const auto update = [&] {
      const double scale = std::min(1.0, kMaxNorm / (std::sqrt(sum_squares) + 1e-6));
      stream->Clear(marks);
      stream->Update({{AdamRule(kAdamW, step, scale), gradient.KernelArgument<float>(),
                       master.KernelArgument<float>(), first_moment.KernelArgument<float>(),
                       second_moment.KernelArgument<float>(), weight.KernelArgument(),
                       FloatType::kBF16, count, marks.KernelArgument<kernels::TileMark>()}},
                     {journal.memory.view.KernelArgument<float>(), lane_count});
      return stream->Record().Wait();
    };
    ASSIGN_OR_RETURN(const double norm_seconds, SecondsOf(norm));
    ASSIGN_OR_RETURN(const double update_seconds, SecondsOf(update));
    ASSIGN_OR_RETURN(const double copy_seconds,
                     SecondsOf([&] { return CopyNow(*stream, copy, master); }));
    report["seconds"].push_back(norm_seconds + update_seconds);
    // For each element, the update reads 16 bytes and writes 14, not counting the journal, which
    // stays in the cache. The copy reads 4 and writes 4.
    report["update_gbps"].push_back(30e-9 * count / update_seconds);
    report["copy_gbps"].push_back(8e-9 * count / copy_seconds);
  }
  ASSIGN_OR_RETURN(report["last_weights"], LastPeriod(*stream, weight, FloatType::kBF16));
  ASSIGN_OR_RETURN(const auto moments, LastPeriod(*stream, first_moment, FloatType::kF32));
  report["last_first_moment"] = moments.back();
  return report;
}

}  // namespace
}  // namespace paramd::bench

// NOLINTNEXTLINE(bugprone-exception-escape): CLI11 throws elsewhere only for a misdescribed flag.
int main(int argc, char** argv) {
  paramd::bench::Options options;
  CLI::App app("Times norm, clip, AdamW and the cast to bf16, and prints JSON.");
  app.add_option("--device", options.device);
  app.add_option("--mebi-elements", options.mebi_elements)->check(CLI::PositiveNumber);
  app.add_option("--threads", options.threads)->check(CLI::PositiveNumber);
  app.add_option("--steps", options.steps)->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);
  return paramd::bench::Print(Measure(options));
}
