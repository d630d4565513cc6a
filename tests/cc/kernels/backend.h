// An implementation of the kernels, as the tests see it: calls take host arrays, and are done on
// return. Each test program links one file that lists its backends.
#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "kernels/optimizer.h"
#include "kernels/training.h"

namespace paramd::kernels {

using TrainingPass = std::variant<NormForward, NormBackward, GluForward, GluBackward, Rope,
                                  CrossEntropyForward, CrossEntropyBackward>;

inline std::size_t WantedGradients(const NormBackward& pass) {
  return (pass.dweight.data != nullptr ? 1 : 0) + (pass.dbias.data != nullptr ? 1 : 0);
}

class Backend {
 public:
  virtual ~Backend() = default;

  virtual void Run(std::vector<ConvertSegment> segments) = 0;
  virtual void Run(std::vector<AccumulateSegment> segments) = 0;
  virtual void Run(std::vector<RescaleSegment> segments) = 0;
  virtual void Run(std::vector<UpdateSegment> segments, Journal journal) = 0;
  virtual void UndoTornTiles(std::vector<UpdateSegment> segments, Journal journal) = 0;
  // The workspace starts full of NaNs.
  virtual std::vector<double> Measure(std::vector<NormSegment> segments, VectorNorm norm) = 0;
  // A workspace, if the pass needs one, starts full of NaNs.
  virtual void Run(TrainingPass pass) = 0;
};

std::vector<std::string> BackendNames();
std::unique_ptr<Backend> NewBackend(const std::string& name);

}  // namespace paramd::kernels
