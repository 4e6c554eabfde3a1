// The forward kernel: a block owns queries and streams k and v.
#pragma once

#include "ops/pair_attention/sm80/mainloop.cuh"
#include "ops/pair_attention/sm80/softmax.cuh"

namespace sidelong::pair::sm80 {

// Two lanes of each quad look after one of its queries each.
template <class C>
SIDELONG_DEVICE Query own_query(const WorkTile<C>& work, int r) {
  return {work.batch, work.row + r, work.head, work.warp_token + cuda::token_of(lane(), lane() % kQuad)};
}

// Returns whether this lane's query needs the exact path.
template <class C>
SIDELONG_DEVICE bool write_row(RunningSoftmax<C>& softmax, const Parameters& p, const WorkTile<C>& work, int r) {
  const Problem& problem = p.problem;
  auto& [out, row_max, sum] = softmax;
  // An infinite key or value splits into infinity and NaN. The exact path tells that from a true NaN.
  const unsigned with_nan = C::kSplit ? C::tokens_with_nan(out) : 0;
  if (problem.gate) {
    typename C::Features gate;
    work.global_tile(problem.gate, r).load(gate);
#pragma unroll
    for (int i = 0; i < C::kDim / 2; ++i) out[i] *= cuda::sigmoid(gate[i]);
  }
  const float sums[] = {cuda::sum_across(sum[0], kQuad), cuda::sum_across(sum[1], kQuad)};
  const auto inverse = [](float x) { return x == 0 ? 0 : cuda::fast_reciprocal(x); };
  work.global_tile(problem.out, r).store(out, inverse(sums[0]), inverse(sums[1]));

  const int side = lane() % kQuad;
  const int query = own_query(work, r).index;
  if (side >= 2 || query >= problem.queries) return false;
  const float total = side == 0 ? sums[0] : sums[1];
  const float first = total == 0 ? -kInfinity : side == 0 ? row_max[0] : row_max[1];
  if constexpr (C::kSplit) {
    write_lse(problem, work.batch, work.row + r, work.head, query, first, logf(total), p.offsets);
  } else {
    write_lse(problem, work.batch, work.row + r, work.head, query, kLn2 * (first + __log2f(total)), 0, p.offsets);
  }
  if (total != 0 && (with_nan >> cuda::token_of(lane(), side) & 1) != 0) return true;
  return needs_exact_path<typename C::T>(C::kSplit ? first : kLn2 * first, total);
}

// Bit r of `large_rows` is what write_row returned. Inlined, this would make the main loop spill.
template <class C>
__device__ __noinline__ void redo_large_queries(const Parameters& p, unsigned large_rows) {
  const WorkTile<C> work(p, WorkTile<C>::slab(p));
#pragma unroll 1
  for (int r = 0; r < work.rows; ++r) {
    redo_exactly<typename C::T>(p.problem, own_query(work, r), (large_rows >> r & 1) != 0);
  }
}

template <class C>
__global__ __launch_bounds__(C::kThreads, C::kBlocks) void forward_kernel(const __grid_constant__ Parameters p) {
  const WorkTile<C> work(p, WorkTile<C>::slab(p));
  typename C::Owned q[C::kRows];
  RunningSoftmax<C> softmax[C::kRows];
  work.for_each_row([&](int r) { q[r].open(p.problem.q, work.batch, work.row + r, work.head, work.warp_token); });

  work.stream(p.problem.k, p.problem.v, [&](int step, const std::byte* stage) {
    Scores bias;
    work.load_bias(bias, step, stage);
    const auto logits = [&](Scores& x, int r) {
      find_logits<C>(x, p, q[r], work.tile(stage, 0, r), bias, work.streamed_masks(stage, r));
    };
    // The usual step has no branch between its rows, so that one's exponentials overlap the next one's product.
    if (!C::kSplit && step > 0 && work.rows == C::kRows) {
      typename C::Weights weights[C::kRows];
      float2 added[C::kRows];
      float most = 0;
#pragma unroll
      for (int r = 0; r < C::kRows; ++r) {
        Scores x;
        logits(x, r);
        added[r] = softmax[r].weigh_by_old_row_max(x, p.scale_log2e);
        weights[r] = C::round(x);
        most = fmaxf(most, fmaxf(added[r].x, added[r].y));
      }
      if (__all_sync(cuda::kFullWarp, most <= kWeightLimit<typename C::T>)) {
#pragma unroll
        for (int r = 0; r < C::kRows; ++r) {
          softmax[r].accept(added[r]);
          C::add_weighted(softmax[r].out, weights[r], work.tile(stage, 1, r));
        }
        return;
      }
    }
    work.for_each_row([&](int r) {
      Scores x;
      logits(x, r);
      softmax[r].weigh_by_largest(x, p.scale_log2e);
      C::add_weighted(softmax[r].out, C::round(x), work.tile(stage, 1, r));
    });
  });
  unsigned large_rows = 0;
  work.for_each_row([&](int r) { large_rows |= (write_row(softmax[r], p, work, r) ? 1 : 0) << r; });
  if (__any_sync(cuda::kFullWarp, large_rows != 0) != 0) redo_large_queries<C>(p, large_rows);
}

}  // namespace sidelong::pair::sm80
