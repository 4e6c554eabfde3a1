// The two backward sweeps. Both recompute the weights P and the scores' gradient dS = P (dO v^T - delta).
//
//   owning queries:  owns (q, dO), streams (k, v):   dq += dS k,     dbias += dS
//   owning keys:     owns (k, v), streams (q, dO):   dk += dS^T q,   dv += P^T dO,   dmask += dS^T 1
//
// So dq, dk and dv each have one writer. The bias gradient is summed over a block's rows in registers, and
// over blocks by reductions into L2.
#pragma once

#include "pair_attention/sm90/pipeline.cuh"

namespace sidelong::pair::sm90 {

// One thread alone adds to each element, so the order of the sum is fixed.
SIDELONG_DEVICE void add_mask_gradient(const SweepParameters& p, const Place& at, const Scores& gradient) {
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

// With Sums, it also adds up the gradient of the bias (owning queries) or of the mask (owning keys).
template <class Type, int Dim, bool WideBias, Sweep S, bool Sums>
struct BackwardSweep {
  using T = Type;
  using Retry = void;
  using L = Layout<S, Dim, WideBias>;
  using Products = TileProducts<T, Dim>;
  static constexpr bool kOwnsKeys = S == Sweep::kKeys;
  static constexpr bool kSumsBias = Sums && !kOwnsKeys;

  struct Step {
    Scores scores;
    Scores grads;
    SIDELONG_DEVICE void pin() { hopper::pin(scores), hopper::pin(grads); }
  };

  const SweepParameters& p;
  Features<Dim> grad_owned[L::kRows] = {};  // dq or dk
  Features<Dim> grad_v[L::kRows] = {};
  Weights weights = {};
  Weights grad_weights = {};
  Scores grad_bias = {};
  // This thread's, in the first tile of its slab and in the tile under way.
  float* own_sums = p.bias_sums +
                    (blockIdx.x / p.slab_blocks * p.slab_tiles + threadIdx.x / kGroupThreads) * kTileScores +
                    group_thread() * 4;
  float* bias_sums = nullptr;

  SIDELONG_DEVICE void start_tile(const Work& work, bool first) {
    if constexpr (kSumsBias) {
      bias_sums = first ? own_sums + std::int64_t{work.bias} * kTileScores
                        : bias_sums + std::int64_t{work.step * p.owned_tiles} * kTileScores;
    }
  }

  // A warp that issues all its reductions at once waits for them.
  SIDELONG_DEVICE void end_tile(int part, bool when = true) {
    constexpr int kStarts[] = {0, 16, 24, 32};
#pragma unroll
    for (int i = 0; kSumsBias && i < kThreadScores; i += 4) {
      if (i < kStarts[part] || i >= kStarts[part + 1]) continue;
      asm volatile("{.reg .pred now; setp.ne.b32 now, %5, 0; @now red.global.add.v4.f32 [%0], {%1, %2, %3, %4};}" ::"l"(
                       bias_sums + i * kGroupThreads),
                   "f"(grad_bias[i]), "f"(grad_bias[i + 1]), "f"(grad_bias[i + 2]), "f"(grad_bias[i + 3]),
                   "r"(static_cast<int>(when))
                   : "memory");
    }
  }

  SIDELONG_DEVICE void score(Step& step, const GroupView<T, L>& view, int r, bool /*masked*/) {
    Products::dot(step.scores, view.owned(0, r), view.streamed(0, r));
    add_doubled_dot(step.scores, view.owned_terms(r), view.streamed_terms(r));
    Products::dot(step.grads, view.owned(1, r), view.streamed(1, r));
    if constexpr (kOwnsKeys) {
      add_doubled_dot(step.grads, view.constant_terms(), view.streamed_terms(r));
    } else {
      add_doubled_dot(step.grads, view.owned_terms(r), view.constant_terms());
    }
  }

  template <bool First, class AddBias>
  SIDELONG_DEVICE void weigh(const GroupView<T, L>& view, Step& step, int r, AddBias add_bias) {
    add_bias();
#pragma unroll
    for (int i = 0; i < kThreadScores; ++i) {
      step.scores[i] = fast_exp2(step.scores[i]);
      step.grads[i] *= step.scores[i];
      if constexpr (kSumsBias) grad_bias[i] = r == 0 ? step.grads[i] : grad_bias[i] + step.grads[i];
    }
    round_to_weights<T>(grad_weights, step.grads);
    if constexpr (kOwnsKeys) round_to_weights<T>(weights, step.scores);
    if constexpr (kOwnsKeys && Sums) add_mask_gradient(p, view.place(r), step.grads);
  }

  SIDELONG_DEVICE void add(int r, Operand streamed, bool starts) {
    Products::add_weighted(grad_owned[r], grad_weights, streamed, starts);
    if constexpr (kOwnsKeys) Products::add_weighted(grad_v[r], weights, streamed + L::kStreamedTensorBytes, starts);
  }
  SIDELONG_DEVICE void pin_sums(int r) {
    pin(grad_owned[r]), pin(grad_weights);
    if constexpr (kOwnsKeys) pin(grad_v[r]), pin(weights);
  }

  SIDELONG_DEVICE void prepare_write(int /*r*/, int /*round*/) {}

  SIDELONG_DEVICE void write(const GroupView<T, L>& view, int r) {
    const float scale = p.problem.scale;
    view.put_result(0, grad_owned[r], scale, scale);
    if constexpr (kOwnsKeys) view.put_result(1, grad_v[r], 1, 1);
  }
};

}  // namespace sidelong::pair::sm90
