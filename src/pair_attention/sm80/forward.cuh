// The forward sweep: a block owns queries and streams k and v.
#pragma once

#include "pair_attention/sm80/pipeline.cuh"

namespace sidelong::pair::sm80 {

// The softmax of one lane's two queries in one row, over the keys so far.
template <class C>
struct RunningSoftmax {
  static constexpr float kNoShift = -0x1p100F;  // finite, so that a hidden key's weight is 0 and not NaN
  // How far a logit may pass the shift before that moves. The weights then stay far inside float16. Slack makes the
  // sum's logarithm larger and so coarser, which true float32 would show.
  static constexpr float kSlack = C::kArithmetic == Arithmetic::kSplit ? 0 : 8;

  typename C::Features out = {};
  float shift[2] = {kNoShift, kNoShift};
  float sum[2] = {};  // over this lane's keys only

  SIDELONG_DEVICE static float exponential(float x) { return C::kNatural ? cuda::fast_exp(x) : cuda::fast_exp2(x); }

  // Turns logits into weights.
  SIDELONG_DEVICE void weigh(Scores& x) {
    float largest[2] = {x[0], x[2]};
#pragma unroll
    for (int i = 0; i < kLaneScores; ++i) largest[side_of(i)] = fmaxf(largest[side_of(i)], x[i]);
    if (__any_sync(cuda::kFullWarp, largest[0] > shift[0] + kSlack || largest[1] > shift[1] + kSlack)) {
      float factor[2];
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const float raised = fmaxf(shift[side], cuda::max_across(largest[side], kQuad));
        factor[side] = exponential(shift[side] - raised);
        shift[side] = raised;
        sum[side] *= factor[side];
      }
#pragma unroll
      for (int i = 0; i < C::kDim / 2; ++i) out[i] *= factor[side_of(i)];
    }
    float added[2] = {};
#pragma unroll
    for (int i = 0; i < kLaneScores; ++i) {
      x[i] = exponential(x[i] - shift[side_of(i)]);
      added[side_of(i)] = i == 0 || i == 2 ? x[i] : added[side_of(i)] + x[i];
    }
    sum[0] += added[0], sum[1] += added[1];
  }

  SIDELONG_DEVICE void write(const Parameters& p, const Item<C>& item, int r) {
    const Problem& problem = p.problem;
    if (problem.gate) {
      typename C::Features gate;
      item.global_tile(problem.gate, r).load(gate);
#pragma unroll
      for (int i = 0; i < C::kDim / 2; ++i) out[i] *= cuda::sigmoid(gate[i]);
    }
    const float sums[] = {cuda::sum_across(sum[0], kQuad), cuda::sum_across(sum[1], kQuad)};
    const auto inverse = [](float x) { return x == 0 ? 0 : cuda::fast_reciprocal(x); };
    item.global_tile(problem.out, r).store(out, inverse(sums[0]), inverse(sums[1]));

    const int side = lane() % kQuad;
    const int query = item.warp_token + cuda::token_of(lane(), side);
    if (side >= 2 || query >= problem.queries) return;
    const float total = side == 0 ? sums[0] : sums[1];
    const float first = total == 0 ? -kInfinity : side == 0 ? shift[0] : shift[1];
    if constexpr (C::kNatural) {
      p.offsets.write_lse(problem, item.batch, item.row + r, item.head, query, first, logf(total));
    } else {
      p.offsets.write_lse(problem, item.batch, item.row + r, item.head, query, kLn2 * (first + __log2f(total)), 0);
    }
  }
};

template <class C>
__global__ __launch_bounds__(C::kThreads, C::kBlocks) void forward_sweep(const __grid_constant__ Parameters p) {
  const Item<C> item(p, Item<C>::slab(p));
  typename C::Owned q[C::kRows];
  RunningSoftmax<C> softmax[C::kRows];
  item.for_each_row([&](int r) { q[r].open(p.problem.q, item.batch, item.row + r, item.head, item.warp_token); });

  item.stream(p.problem.k, p.problem.v, [&](int step, const std::byte* stage) {
    Scores bias = {};
    item.load_bias(bias, step, stage);
    item.for_each_row([&](int r) {
      Scores x;
      C::template dot<false>(x, q[r], item.tile(stage, 0, r));
      const auto* masks = item.template streamed_terms<float>(stage, r);
#pragma unroll
      for (int i = 0; i < kLaneScores; ++i) x[i] = logit<C>(p, x[i], bias[i], mask_of(masks, i));
      softmax[r].weigh(x);
      C::add_weighted(softmax[r].out, x, item.tile(stage, 1, r));
    });
  });
  item.for_each_row([&](int r) { softmax[r].write(p, item, r); });
}

}  // namespace sidelong::pair::sm80
