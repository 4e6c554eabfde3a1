// Conversions and approximate functions that are one instruction each.
#pragma once

#include "cuda/arch/basics.cuh"

namespace sidelong::cuda {

// Two floats, rounded to T, in one register.
template <class T>
SIDELONG_DEVICE std::uint32_t pack(float low, float high) {
  std::uint32_t both;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  }
  return both;
}

template <class T>
SIDELONG_DEVICE float2 unpack(std::uint32_t both) {
  if constexpr (std::is_same_v<T, Half>) {
    return __half22float2(reinterpret_cast<const __half2&>(both));
  } else {
    return {__uint_as_float(both << 16), __uint_as_float(both & 0xffff0000U)};
  }
}

// One instruction; results below 2^-126 are zero.
SIDELONG_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

SIDELONG_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace sidelong::cuda
