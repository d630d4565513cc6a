#pragma once

// Marks a function that both the CPU's and the GPU's kernels call.
#ifdef __CUDACC__
#define PARAMD_ANYWHERE __host__ __device__ __forceinline__
#else
#define PARAMD_ANYWHERE inline
#endif
