// What both GPU families do to a line of the scores, the bias or the key mask.
#pragma once

#include "common/arena.h"
#include "cuda/device.h"
#include "cuda/numeric.cuh"
#include "pair_attention/problem.h"

namespace sidelong::pair {

// The scale that the logits use. One nearer zero than this gives the same logits to float32, and dividing
// by it would overflow.
inline float logit_scale(float scale) {
  constexpr float kSmallest = 0x1p-60F;
  return scale > -kSmallest && scale < kSmallest ? kSmallest : scale;
}

// Finite biases and masks stop at this floor, after their offsets are taken. Any other key still outweighs
// one at the floor, and a query whose keys are all there keeps a log-sum-exp that float32 can resolve.
SIDELONG_DEVICE float floor_finite(float x) {
  constexpr float kFloor = -0x1p17F;
  return x < kFloor && x != -kInfinity ? kFloor : x;
}

// A forward sweep moves a query's shift when its weights pass this. float16 ends at 2^16; the other limit leaves
// float32 room for the sum of weights times values.
template <class T>
inline constexpr float kWeightLimit = std::is_same_v<T, cuda::Half> ? 0x1p15F : 0x1p50F;
inline constexpr float kNoShift = -0x1p100F;  // finite, so that a hidden key's weight is 0 and not NaN

// What is taken from each line of the bias, as [planes][queries], and of the mask, as [batch][rows].
struct Offsets {
  float* bias = nullptr;
  float* mask = nullptr;

  Offsets() = default;
  Offsets(const Problem& p, Arena& arena)
      : bias(arena.take<float>(p.bias_planes() * p.queries)), mask(arena.take<float>(p.batch * p.rows)) {}

  // Writes a query's stats, and its log-sum-exp with the offsets given back, where they are wanted.
  SIDELONG_DEVICE void write_lse(const Problem& p, int batch, int row, int head, int query, float first,
                                 float second) const {
    if (p.stats) {
      float* stats = p.stats.at<float>(batch, row, head, query);
      const bool apart = p.stats.shape[4] > 1;
      stats[0] = apart ? first : first + second;
      if (apart) stats[p.stats.stride[4]] = second;
    }
    if (!p.lse) return;
    float lse = first + second;
    if (p.pair_bias) lse += bias[p.bias_plane(batch, head) * p.queries + query];
    *p.lse.at<float>(batch, row, head, query) = lse + mask[batch * p.rows + row];
  }
};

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

// Of the bias or its gradient, as [batch, 1, heads, queries, keys].
SIDELONG_DEVICE std::int64_t plane_offset(const Strided& tensor, unsigned plane) {
  const auto heads = static_cast<unsigned>(tensor.shape[2]);
  return tensor.offset(plane / heads, 0, plane % heads);
}

// Adds up the heads of [batch][rows][heads][keys], in order.
void sum_mask_gradient(const float* sums, std::int64_t heads, const Strided& gradient, const cuda::Queue& queue);

}  // namespace sidelong::pair
