// The hooks of the two backward kernels. Both recompute the weights P and the scores' gradient dS = P (dO v^T - delta).
//
//   dQ:     owns (q, dO), streams (k, v):   dq += dS k,     dbias += dS
//   dK/dV:  owns (k, v), streams (q, dO):   dk += dS^T q,   dv += P^T dO,   dmask += dS^T 1
//
// So dq, dk and dv each have one writer. The bias gradient is summed over a block's rows in registers, and
// over blocks by reductions into L2.
#pragma once

#include "ops/pair_attention/sm90/hooks.cuh"

namespace sidelong::pair::sm90 {

// One thread alone adds to each element, so the order of the sum is fixed.
SIDELONG_DEVICE void add_mask_gradient(const Parameters& p, const TileCoord& at, const Scores& gradient) {
  const Problem& problem = p.problem;
  float sums[2] = {};
#pragma unroll
  for (int i = 0; i < kThreadScores; ++i) sums[side_of(i)] += gradient[i];
  const float upper = sum_across(sums[0], kQuad);
  const float lower = sum_across(sums[1], kQuad);
  const int side = group_thread() % kQuad;
  const int key = at.token() + token_of(group_thread(), side);
  if (side >= 2 || at.row >= problem.rows || key >= problem.keys) return;
  atomicAdd(p.mask_sums + ((at.batch * problem.rows + at.row) * problem.heads + at.head) * problem.keys + key,
            side == 0 ? upper : lower);
}

// With Sums, it also adds up the gradient of the bias (dQ) or of the mask (dK/dV).
template <class Type, int Dim, bool WideBias, Kernel S, bool Sums>
struct Backward {
  using T = Type;
  using Retry = void;
  using L = Layout<S, Dim, WideBias>;
  using Products = TileProducts<T, Dim>;
  static constexpr bool kOwnsKeys = S == Kernel::kDkv;
  static constexpr bool kSumsBias = Sums && !kOwnsKeys;

  struct Step {
    Scores scores;
    Scores grads;
    SIDELONG_DEVICE void pin() { cuda::pin(scores), cuda::pin(grads); }
  };

  const Parameters& p;
  Features<Dim> grad_owned[L::kRows] = {};  // dq or dk
  Features<Dim> grad_v[L::kRows] = {};
  Weights weights = {};
  Weights grad_scores = {};
  Scores grad_bias = {};  // of one streamed tile, summed over the rows
  // Where this thread adds grad_bias: in the first tile of its slab, and in the tile under way.
  float* own_sums = p.bias_sums +
                    (blockIdx.x / p.slab_blocks * p.slab_tiles + threadIdx.x / kGroupThreads) * kTileScores +
                    group_thread() * 4;
  float* bias_sums = nullptr;

  SIDELONG_DEVICE void issue_scores(Step& step, const GroupView<T, L>& view, int r, bool /*masked*/) {
    Products::dot(step.scores, view.owned(0, r), view.streamed(0, r));
    add_doubled_dot(step.scores, view.owned_addends(r), view.streamed_addends(r));
    Products::dot(step.grads, view.owned(1, r), view.streamed(1, r));
    if constexpr (kOwnsKeys) {
      add_doubled_dot(step.grads, view.constant_addends(), view.streamed_addends(r));
    } else {
      add_doubled_dot(step.grads, view.owned_addends(r), view.constant_addends());
    }
  }

  // The addends have already taken the log-sum-exp from the logits, and delta from step.grads.
  template <bool First>
  SIDELONG_DEVICE void make_weights(const GroupView<T, L>& view, Step& step, int r) {
#pragma unroll
    for (int i = 0; i < kThreadScores; ++i) {
      step.scores[i] = fast_exp2(step.scores[i]);
      step.grads[i] *= step.scores[i];
      if constexpr (kSumsBias) grad_bias[i] = r == 0 ? step.grads[i] : grad_bias[i] + step.grads[i];
    }
    round_to_weights<T>(grad_scores, step.grads);
    if constexpr (kOwnsKeys) round_to_weights<T>(weights, step.scores);
    if constexpr (kOwnsKeys && Sums) add_mask_gradient(p, view.coord(r), step.grads);
  }

  SIDELONG_DEVICE void issue_accumulation(int r, Operand streamed, bool starts) {
    Products::add_weighted(grad_owned[r], grad_scores, streamed, starts);
    if constexpr (kOwnsKeys) Products::add_weighted(grad_v[r], weights, streamed + L::kStreamedTensorBytes, starts);
  }
  SIDELONG_DEVICE void pin_accumulators(int r) {
    pin(grad_owned[r]), pin(grad_scores);
    if constexpr (kOwnsKeys) pin(grad_v[r]), pin(weights);
  }

  SIDELONG_DEVICE void start_row_sums(int /*r*/) {}
  SIDELONG_DEVICE void continue_row_sums(int /*r*/) {}

  SIDELONG_DEVICE void write_results(const GroupView<T, L>& view, int r) {
    const float scale = p.problem.scale;
    view.put_result(0, grad_owned[r], scale, scale);
    if constexpr (kOwnsKeys) view.put_result(1, grad_v[r], 1, 1);
  }

  SIDELONG_DEVICE void begin_tile(const WorkTile& work, bool first) {
    if constexpr (kSumsBias) {
      bias_sums = first ? own_sums + std::int64_t{work.bias} * kTileScores
                        : bias_sums + std::int64_t{work.direction * p.owned_tiles} * kTileScores;
    }
  }

  // A warp that issued all of a tile's reductions at once would wait for them, so they go in three batches.
  SIDELONG_DEVICE void after_tile() { add_to_bias_sums(0, 16, true); }
  SIDELONG_DEVICE void before_next_products(bool follows) { add_to_bias_sums(16, 24, follows); }
  SIDELONG_DEVICE void during_next_products(bool follows) { add_to_bias_sums(24, kThreadScores, follows); }

  SIDELONG_DEVICE void add_to_bias_sums(int first, int end, bool when) {
#pragma unroll
    for (int i = first; kSumsBias && i < end; i += 4) {
      add_to_global(bias_sums + i * kGroupThreads, {grad_bias[i], grad_bias[i + 1], grad_bias[i + 2], grad_bias[i + 3]},
                    when);
    }
  }
};

}  // namespace sidelong::pair::sm90
