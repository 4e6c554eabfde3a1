// The offsets and the bounds of the pair bias. A line of it is what one query adds to its keys.
#pragma once

#include "cuda/numeric.cuh"
#include "ops/pair_attention/problem.h"

namespace sidelong::pair {

// What the tensor-core kernels add for a bias or a mask, after its offset is taken. A query that these bounds change
// gets a large row maximum, and so takes the exact path:
// - A finite value stops at a floor, where it cannot overflow when it is divided by the scale.
// - A large bias becomes huge, or a mask might cancel it and leave a small logit with a large error.
inline constexpr float kLargeBias = -kMaskLikeBias;
SIDELONG_DEVICE float floor_finite(float x) {
  constexpr float kFloor = -0x1p60F;
  return x < kFloor && x != -kInfinity ? kFloor : x;
}
SIDELONG_DEVICE float bound_bias(float x) { return x > kLargeBias ? 0x1p62F : floor_finite(x); }

// The offset of the line of the bias that begins at `start`. A whole warp calls it, and stops at the first values that
// rule an offset out.
SIDELONG_DEVICE float find_bias_offset(const Problem& p, std::int64_t start) {
  float largest = -kInfinity;
  for (std::int64_t first = 0; first < p.keys && largest < kMaskLikeBias; first += cuda::kWarpSize) {
    const std::int64_t key = first + threadIdx.x % cuda::kWarpSize;
    if (key < p.keys) largest = fmaxf(largest, cuda::load(p.pair_bias, start + key * p.pair_bias.stride[4]));
    largest = cuda::max_across(largest, cuda::kWarpSize);
  }
  return bias_offset(largest);
}

// The same for a line to each lane. Its first value nearly always rules an offset out; the warp searches the others.
SIDELONG_DEVICE float find_own_bias_offset(const Problem& p, std::int64_t start, bool inside) {
  float offset = 0;
  const bool low = inside && cuda::load(p.pair_bias, start) < kMaskLikeBias;
  for (unsigned lanes = __ballot_sync(cuda::kFullWarp, low); lanes != 0; lanes &= lanes - 1) {
    const int lane = __ffs(static_cast<int>(lanes)) - 1;
    const float found = find_bias_offset(p, __shfl_sync(cuda::kFullWarp, start, lane));
    if (threadIdx.x % cuda::kWarpSize == lane) offset = found;
  }
  return offset;
}

// Of the bias or its gradient, as [batch, 1, heads, queries, keys].
SIDELONG_DEVICE std::int64_t plane_offset(const Tensor& tensor, unsigned plane) {
  const auto heads = static_cast<unsigned>(tensor.shape[2]);
  return tensor.offset(plane / heads, 0, plane % heads);
}

}  // namespace sidelong::pair
