// The training kernels as plain formulas, in double precision. They use no workspace, and only the
// norm's backward pass uses the saved statistics.
#pragma once

#include "kernels/training.h"

namespace paramd::kernels::reference {

void Run(const NormForward& pass);
void Run(const NormBackward& pass);
void Run(const GluForward& pass);
void Run(const GluBackward& pass);
void Run(const Rope& pass);
void Run(const CrossEntropyForward& pass);
void Run(const CrossEntropyBackward& pass);

}  // namespace paramd::kernels::reference
