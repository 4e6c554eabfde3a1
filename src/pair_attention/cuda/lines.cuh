// What the bias and the key mask need line by line, before and after the sweeps.
#pragma once

#include "common/arena.h"
#include "cuda/device.h"
#include "cuda/numeric.cuh"
#include "pair_attention/problem.h"

namespace sidelong::pair {

// Finite biases and masks stop at this floor, after their offsets are taken. Any other key still outweighs
// one at the floor, and a query whose keys are all there keeps a log-sum-exp that float32 can resolve.
SIDELONG_DEVICE float floor_finite(float x) {
  constexpr float kFloor = -0x1p17F;
  return x < kFloor && x != -kInfinity ? kFloor : x;
}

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

void find_bias_offsets(const Problem& problem, const Offsets& offsets, const cuda::Queue& queue);

// Adds up the heads of [batch][rows][heads][keys], in order.
void sum_mask_gradient(const float* sums, std::int64_t heads, const Strided& gradient, const cuda::Queue& queue);

}  // namespace sidelong::pair
