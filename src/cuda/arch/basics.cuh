// What all device code uses.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cstdint>
#include <type_traits>

#include "cuda/grid.h"

namespace sidelong::cuda {

#define SIDELONG_DEVICE __device__ __forceinline__

using Half = __half;
using BFloat16 = __nv_bfloat16;

inline constexpr unsigned kFullWarp = 0xffffffffU;

SIDELONG_DEVICE int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }

}  // namespace sidelong::cuda
