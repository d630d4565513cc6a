// An implementation of the kernels, as the tests see it: on host arrays, and done on return. Each
// test program links the file that lists its own.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/optimizer.h"

namespace paramd::kernels {

class Backend {
 public:
  virtual ~Backend() = default;

  virtual void Run(std::vector<ConvertSegment> segments) = 0;
  virtual void Run(std::vector<AccumulateSegment> segments) = 0;
  virtual void Run(std::vector<UpdateSegment> segments) = 0;
  // With a workspace full of NaNs.
  virtual double SumSquares(std::vector<NormSegment> segments) = 0;
};

std::vector<std::string> BackendNames();
std::unique_ptr<Backend> NewBackend(const std::string& name);

}  // namespace paramd::kernels
