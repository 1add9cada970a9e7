// All of the plug-in's kernels: the portable ones, which the build joins behind their dialect, and
// for compute capability 8.0 and later those of this folder, which use parts of them.
#include <anybit_cuda.cu>

#if __CUDA_ARCH__ >= 800
// clang-format off
#include "parameters.hpp"
#include "instructions.cuh"
#include "decoders.cuh"
#include "packing.cuh"
#include "rows.cuh"
#include "products.cuh"
#include "attention.cuh"
#include "recurrent.cuh"
// clang-format on
#endif
