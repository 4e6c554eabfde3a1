// The range of a forward kernel's weights, and what it keeps of each query's softmax.
#pragma once

#include "cuda/numeric.cuh"
#include "ops/pair_attention/problem.h"

namespace sidelong::pair {

// A forward kernel raises a query's row maximum only when its weights pass this. float16 ends at 2^16; the other limit
// leaves float32 room for the sum of weights times values.
template <class T>
inline constexpr float kWeightLimit = std::is_same_v<T, cuda::Half> ? 0x1p15F : 0x1p50F;

// The row maximum before any key. It is finite, so that a hidden key's weight is 0 and not NaN.
inline constexpr float kLowestRowMax = -0x1p100F;

// Writes a query's stats, and its log-sum-exp with offsets(p, batch, row, head, query) given back, where wanted.
template <class OffsetsOf>
SIDELONG_DEVICE void write_lse(const Problem& p, int batch, int row, int head, int query, float first, float second,
                               const OffsetsOf& offsets) {
  if (p.stats) {
    float* stats = p.stats.at<float>(batch, row, head, query);
    const bool apart = p.stats.shape[4] > 1;
    stats[0] = apart ? first : first + second;
    if (apart) stats[p.stats.stride[4]] = second;
  }
  if (p.lse) *p.lse.at<float>(batch, row, head, query) = first + second + offsets(p, batch, row, head, query);
}

}  // namespace sidelong::pair
