// The online softmax of the forward kernels.
#pragma once

#include "ops/pair_attention/cuda/exact.cuh"
#include "ops/pair_attention/sm80/products.cuh"

namespace sidelong::pair::sm80 {

// The softmax of one lane's two queries in one row, over the keys so far.
//
// Subtracting any constant gives the same softmax while the weights stay in range. So the row maximum is lazy: it is
// raised only when a step's weights outgrow their type. Under Arithmetic::kSplit it is always the largest logit, as a
// larger sum would have a coarser logarithm.
template <class C>
struct RunningSoftmax {
  typename C::Features out = {};
  float row_max[2] = {kLowestRowMax, kLowestRowMax};  // natural under Arithmetic::kSplit, and otherwise in base 2
  float sum[2] = {};                                  // over this lane's keys only

  SIDELONG_DEVICE static float exponential(float x) { return C::kSplit ? cuda::fast_exp(x) : cuda::fast_exp2(x); }

  // These two turn `x`, from find_logits, into weights. The first returns their sums for `accept`.
  SIDELONG_DEVICE float2 weigh_by_old_row_max(Scores& x, float scale_log2e) const {
    return exponentiate(x, [=](float dot, float by) { return fmaf(dot, scale_log2e, -by); });
  }

  SIDELONG_DEVICE void weigh_by_largest(Scores& x, float scale_log2e) {
    float largest[2] = {row_max[0], row_max[1]};
#pragma unroll
    for (int i = 0; i < kLaneScores; ++i) {
      x[i] = C::kSplit ? x[i] : __fmul_rn(x[i], scale_log2e);
      largest[side_of(i)] = fmaxf(largest[side_of(i)], x[i]);
    }
    float factor[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      largest[side] = cuda::max_across(largest[side], kQuad);
      factor[side] = exponential(row_max[side] - largest[side]);
      row_max[side] = largest[side];
      sum[side] *= factor[side];
    }
    C::scale(out, factor[0], factor[1]);
    accept(exponentiate(x, [](float logit, float by) { return logit - by; }));
  }

  SIDELONG_DEVICE void accept(float2 added) { sum[0] += added.x, sum[1] += added.y; }

  template <class Exponent>
  SIDELONG_DEVICE float2 exponentiate(Scores& x, Exponent exponent) const {
    float added[2];
#pragma unroll
    for (int i = 0; i < kLaneScores; ++i) {
      x[i] = exponential(exponent(x[i], row_max[side_of(i)]));
      added[side_of(i)] = i == 0 || i == 2 ? x[i] : added[side_of(i)] + x[i];
    }
    return {added[0], added[1]};
  }
};

}  // namespace sidelong::pair::sm80
