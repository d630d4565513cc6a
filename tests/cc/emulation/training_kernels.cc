// Like kernels.cc, but separate, since only the kernels' own tests link these.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "kernels/cuda/cross_entropy.cu"
#include "kernels/cuda/glu.cu"
#include "kernels/cuda/norm.cu"
#include "kernels/cuda/rope.cu"
// NOLINTEND(bugprone-suspicious-include)
