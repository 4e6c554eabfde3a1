// wgmma.cuh's products for TF32. They are apart because CUTLASS's header of all the widths is slow to compile.
#pragma once

#include "cuda/arch/wgmma.cuh"
// After it, since this does not include what it needs.
#include <cute/arch/mma_sm90_gmma_ext.hpp>

namespace sidelong::cuda {
namespace detail {

#define SIDELONG_WGMMA(Columns)                                           \
  template <>                                                             \
  struct Instructions<float, Columns> {                                   \
    using FromRegisters = gmma::MMA_64x##Columns##x8_F32TF32TF32_RS_TN<>; \
  };
SIDELONG_WGMMA(16)
SIDELONG_WGMMA(24)
SIDELONG_WGMMA(40)
SIDELONG_WGMMA(56)
SIDELONG_WGMMA(64)
SIDELONG_WGMMA(80)
SIDELONG_WGMMA(96)
SIDELONG_WGMMA(112)
SIDELONG_WGMMA(128)
#undef SIDELONG_WGMMA

}  // namespace detail

inline constexpr int kTf32Depth = 8;  // the length that one instruction sums over

// sum = a b^T, or sum += a b^T, for a [64][8] tile in registers and the descriptor of a [2 N][8] one. Of each float32
// only the leading 19 bits count.
template <int N>
SIDELONG_DEVICE void wgmma_tf32(float (&sum)[N], bool accumulate, const std::uint32_t* a, std::uint64_t b) {
  wgmma<float>(sum, accumulate, a, b);
}

}  // namespace sidelong::cuda
