// Small helpers that host and device code share.
#pragma once

#include <limits>

#ifdef __CUDACC__
#define SIDELONG_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define SIDELONG_HOST_DEVICE inline
#endif

namespace sidelong {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLog2e = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

template <class Integer>
SIDELONG_HOST_DEVICE constexpr Integer ceil_div(Integer count, int step) {
  return (count + step - 1) / step;
}

template <class Integer>
SIDELONG_HOST_DEVICE constexpr Integer round_up(Integer count, int step) {
  return ceil_div(count, step) * step;
}

}  // namespace sidelong
