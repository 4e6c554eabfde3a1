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

SIDELONG_DEVICE void add_bias_gradient(float* tile, const Scores& gradient) {
#pragma unroll
  for (int i = 0; i < kThreadScores; i += 4) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(tile + i * kGroupThreads + group_thread() * 4),
                 "f"(gradient[i]), "f"(gradient[i + 1]), "f"(gradient[i + 2]), "f"(gradient[i + 3])
                 : "memory");
  }
}

// One thread alone adds to each element, so the order of the sum is fixed.
SIDELONG_DEVICE void add_mask_gradient(const SweepParameters& p, const Item& item, int row, const Scores& gradient) {
  const Problem& problem = p.problem;
  float sums[2] = {};
#pragma unroll
  for (int i = 0; i < kThreadScores; ++i) sums[side_of(i)] += gradient[i];
  const float upper = sum_across(sums[0], kQuad);
  const float lower = sum_across(sums[1], kQuad);
  const int side = group_thread() % kQuad;
  const int key = item.token() + token_of(group_thread(), side);
  if (side >= 2 || row >= problem.rows || key >= problem.keys) return;
  atomicAdd(p.mask_sums + ((item.batch * problem.rows + row) * problem.heads + item.head) * problem.keys + key,
            side == 0 ? upper : lower);
}

// With Sums, it also adds up the gradient of the bias (owning queries) or of the mask (owning keys).
template <class T, class L, bool Sums>
__global__ __launch_bounds__(L::kThreads, 1) void backward_sweep(const __grid_constant__ SweepParameters p) {
  using Products = TileProducts<T, L::kDim>;
  constexpr bool kOwnsKeys = L::kSweep == Sweep::kKeys;
  constexpr bool kSumsBias = Sums && !kOwnsKeys;
  run_pipeline<T, L>(p, [&](Consumer<T, L>& consumer) {
    float* bias_sums = nullptr;
    if constexpr (kSumsBias) {
      const std::int64_t slab_tiles = p.problem.bias_planes() * p.streamed_tiles * p.owned_tiles;
      bias_sums =
          p.bias_sums + (blockIdx.x / p.slab_blocks * slab_tiles + bias_tile(p, consumer.item(), 0)) * kTileScores;
    }

    Features<L::kDim> grad_owned[L::kRows] = {};  // dq or dk
    Features<L::kDim> grad_v[L::kRows] = {};
    Scores bias = {};
    Weights weights = {};
    Weights grad_weights = {};
    Operand streamed = consumer.streamed(0, L::kRows - 1);  // of the step before; the first adds zeros
    const auto add_products = [&](int r) {
      Products::add_weighted(grad_owned[r], grad_weights, streamed);
      if constexpr (kOwnsKeys) Products::add_weighted(grad_v[r], weights, streamed + L::kStreamedTensorBytes);
    };
    const auto pin_products = [&](int r) {
      pin(grad_owned[r]), pin(grad_weights);
      if constexpr (kOwnsKeys) pin(grad_v[r]), pin(weights);
    };

    for (int tile = 0; tile < p.streamed_tiles; ++tile) {
      Scores grad_bias;
      consumer.wait_for_stage();
      consumer.load_bias(bias);
#pragma unroll
      for (int r = 0; r < L::kRows; ++r) {
        const int last = (r + L::kRows - 1) % L::kRows;
        Scores scores;
        Scores grads;
        consumer.take_turn();
        pin_products(last);
        mma_begin();
        Products::dot(scores, consumer.owned(0, r), consumer.streamed(0, r));
        add_doubled_dot(scores, consumer.owned_terms(r), consumer.streamed_terms(r));
        Products::dot(grads, consumer.owned(1, r), consumer.streamed(1, r));
        if constexpr (kOwnsKeys) {
          add_doubled_dot(grads, consumer.constant_terms(), consumer.streamed_terms(r));
        } else {
          add_doubled_dot(grads, consumer.owned_terms(r), consumer.constant_terms());
        }
        add_products(last);
        mma_commit();
        if (r == 0) consumer.convert_bias(bias);
        mma_wait();
        pin(scores), pin(grads), pin_products(last);
        if (r == 0) consumer.release_last_stage(tile > 0);
        consumer.pass_turn();

#pragma unroll
        for (int i = 0; i < kThreadScores; ++i) {
          scores[i] = fast_exp2(fmaf(scores[i], p.scale_log2e, bias[i]));
          grads[i] *= scores[i];
          if constexpr (kSumsBias) grad_bias[i] = r == 0 ? grads[i] : grad_bias[i] + grads[i];
        }
        round_to_weights<T>(grad_weights, grads);
        if constexpr (kOwnsKeys) round_to_weights<T>(weights, scores);
        if constexpr (kOwnsKeys && Sums) {
          const Item item = consumer.item();
          add_mask_gradient(p, item, item.row + r, grads);
        }
        streamed = consumer.streamed(0, r);
      }
      if constexpr (kSumsBias) {
        add_bias_gradient(bias_sums, grad_bias);
        bias_sums += std::int64_t{p.owned_tiles} * kTileScores;
      }
      consumer.leave_stage();
    }
    pin_products(L::kRows - 1);
    mma_begin();
    add_products(L::kRows - 1);
    mma_commit();
    mma_wait();
    pin_products(L::kRows - 1);

    const Item item = consumer.finish_item();
    const auto write = [&](const Strided& to, const Features<L::kDim>(&rows)[L::kRows], float factor) {
      if (!to) return;
#pragma unroll
      for (int r = 0; r < L::kRows; ++r) {
        GlobalTile<T, L::kDim>(to, item.batch, item.row + r, item.head, item.token()).store(rows[r], factor, factor);
      }
    };
    write(kOwnsKeys ? p.gradients.k : p.gradients.q, grad_owned, p.problem.scale);
    if constexpr (kOwnsKeys) write(p.gradients.v, grad_v, 1);
  });
}

}  // namespace sidelong::pair::sm90
