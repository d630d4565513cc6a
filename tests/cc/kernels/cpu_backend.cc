// The Highway kernels: a backend for each SIMD target that this machine has.
#include <hwy/targets.h>

#include <limits>

#include "kernels/cpu/optimizer.h"
#include "kernels/cpu/training.h"
#include "tests/cc/kernels/backend.h"

namespace paramd::kernels {
namespace {

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(std::int64_t target) { hwy::SetSupportedTargetsForTest(target); }
  ~CpuBackend() override { hwy::SetSupportedTargetsForTest(0); }

  void Run(std::vector<ConvertSegment> segments) override { cpu::Convert(segments, pool_); }
  void Run(std::vector<AccumulateSegment> segments) override { cpu::Accumulate(segments, pool_); }

  void Run(std::vector<UpdateSegment> segments, Journal journal) override {
    cpu::Update(segments, journal, pool_);
  }

  void UndoTornTiles(std::vector<UpdateSegment> segments, Journal journal) override {
    cpu::UndoTornTiles(segments, journal);
  }

  void Run(std::vector<RescaleSegment> segments) override { cpu::Rescale(segments, pool_); }

  std::vector<double> Measure(std::vector<NormSegment> segments, VectorNorm norm) override {
    std::vector<double> workspace(cpu::MeasureWorkspace(segments),
                                  std::numeric_limits<double>::quiet_NaN());
    cpu::Measure(segments, norm, workspace, pool_);
    workspace.resize(segments.size());
    return workspace;
  }

  void Run(TrainingPass pass) override {
    std::vector<float> workspace;
    if (auto* backward = std::get_if<NormBackward>(&pass)) {
      const std::size_t each = cpu::NormWorkspace(backward->norm.rows, backward->norm.width);
      workspace.assign(WantedGradients(*backward) * each, std::numeric_limits<float>::quiet_NaN());
      backward->workspace = workspace.data();
    }
    std::visit([&](const auto& each) { cpu::Run(each, pool_); }, pass);
  }

 private:
  cpu::ThreadPool pool_{3};
};

}  // namespace

std::vector<std::string> BackendNames() {
  std::vector<std::string> names;
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    names.emplace_back(hwy::TargetName(target));
  }
  return names;
}

std::unique_ptr<Backend> NewBackend(const std::string& name) {
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    if (name == hwy::TargetName(target)) return std::make_unique<CpuBackend>(target);
  }
  return nullptr;
}

}  // namespace paramd::kernels
