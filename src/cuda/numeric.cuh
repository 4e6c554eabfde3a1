// Elements of a type that is known only at run time, exponentials and warp reductions.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/strided.h"
#include "cuda/arch/math.cuh"

namespace sidelong::cuda {

// An element of a float tensor whose type is known only at run time.
template <class Tensor>
SIDELONG_DEVICE float load(const Tensor& tensor, std::int64_t offset) {
  if (tensor.type == DataType::kFloat32) return static_cast<const float*>(tensor.data)[offset];
  if (tensor.type == DataType::kFloat16) return __half2float(static_cast<const Half*>(tensor.data)[offset]);
  return __bfloat162float(static_cast<const BFloat16*>(tensor.data)[offset]);
}

template <class Tensor>
SIDELONG_DEVICE void store(const Tensor& tensor, std::int64_t offset, float value) {
  if (tensor.type == DataType::kFloat32) {
    static_cast<float*>(tensor.data)[offset] = value;
  } else if (tensor.type == DataType::kFloat16) {
    static_cast<Half*>(tensor.data)[offset] = __float2half(value);
  } else {
    static_cast<BFloat16*>(tensor.data)[offset] = __float2bfloat16(value);
  }
}

SIDELONG_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2e); }
SIDELONG_DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-kLog2e * x)); }

// Over each aligned group of `lanes` lanes, a power of two, or over the warp if that is more. The whole warp must
// call these.
template <class Combine>
SIDELONG_DEVICE float reduce_across(float x, int lanes, Combine combine) {
  if (lanes >= kWarpSize) {
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      x = combine(x, __shfl_xor_sync(kFullWarp, x, step));
    }
    return x;
  }
#pragma unroll
  for (int step = 1; step < kWarpSize / 2; step *= 2) {
    if (step >= lanes) break;
    x = combine(x, __shfl_xor_sync(kFullWarp, x, step));
  }
  return x;
}

SIDELONG_DEVICE float sum_across(float x, int lanes) {
  return reduce_across(x, lanes, [](float a, float b) { return a + b; });
}

SIDELONG_DEVICE float max_across(float x, int lanes) {
  return reduce_across(x, lanes, [](float a, float b) { return fmaxf(a, b); });
}

// Calls call.operator()<T>() with the C++ type of a float tensor. Being constexpr, it serves kernels too.
template <class Call>
constexpr void with_float_type(DataType type, const Call& call) {
  if (type == DataType::kFloat32) call.template operator()<float>();
  if (type == DataType::kFloat16) call.template operator()<Half>();
  if (type == DataType::kBFloat16) call.template operator()<BFloat16>();
}

// For grid-stride loops.
SIDELONG_DEVICE std::int64_t grid_thread() { return std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
SIDELONG_DEVICE std::int64_t grid_threads() { return std::int64_t{gridDim.x} * blockDim.x; }

}  // namespace sidelong::cuda
