// The Highway kernels: a backend for each SIMD target that this machine has.
#include <hwy/targets.h>

#include <limits>

#include "kernels/cpu/optimizer.h"
#include "tests/cc/kernels/backend.h"

namespace paramd::kernels {
namespace {

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(std::int64_t target) { hwy::SetSupportedTargetsForTest(target); }
  ~CpuBackend() override { hwy::SetSupportedTargetsForTest(0); }

  void Run(std::vector<ConvertSegment> segments) override { cpu::Convert(segments, pool_); }
  void Run(std::vector<AccumulateSegment> segments) override { cpu::Accumulate(segments, pool_); }
  void Run(std::vector<UpdateSegment> segments) override { cpu::Update(segments, pool_); }

  double SumSquares(std::vector<NormSegment> segments) override {
    std::vector<double> workspace(cpu::SumSquaresWorkspace(segments),
                                  std::numeric_limits<double>::quiet_NaN());
    return cpu::SumSquares(segments, workspace, pool_);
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
