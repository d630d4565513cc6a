// The real kernel source, for the host compiler and clang-tidy.
#include "kernels/cuda/optimizer.cu"  // NOLINT(bugprone-suspicious-include)
