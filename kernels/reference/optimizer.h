// The optimizer kernels as plain scalar loops. They define the results: the other implementations
// are tested against these, and only tests call them.
#pragma once

#include "kernels/optimizer.h"

namespace paramd::kernels::reference {

void Convert(const ConvertSegment& segment);
void Accumulate(const AccumulateSegment& segment);
void Update(const UpdateSegment& segment);  // Ignores the marks.
void Rescale(const RescaleSegment& segment);
double Measure(const NormSegment& segment, VectorNorm norm);

}  // namespace paramd::kernels::reference
