// The two backward kernels. Both recompute the weights P and the scores' gradient dS = P (dO v^T - delta).
//
//   dQ:     owns (q, dO), streams (k, v):   dq += dS k,     dbias += dS
//   dK/dV:  owns (k, v), streams (q, dO):   dk += dS^T q,   dv += P^T dO,   dmask += dS^T 1
#pragma once

#include "ops/pair_attention/sm80/mainloop.cuh"

namespace sidelong::pair::sm80 {

// Turns `x`, from find_logits, into P, and finds dS. query(i) gives score i's addends.
template <class C, class Query>
SIDELONG_DEVICE void differentiate(Scores& x, Scores& grads, const Parameters& p, const typename C::Owned& owned,
                                   const std::byte* tile, Query query) {
#pragma unroll
  for (int i = 0; i < kLaneScores; ++i) grads[i] = C::kSplit ? 0 : query(i).minus_delta;
  C::template add_dot<C::kOwnsKeys>(grads, owned, tile);
#pragma unroll
  for (int i = 0; i < kLaneScores; ++i) {
    const QueryAddends addends = query(i);
    x[i] = cuda::fast_exp2(C::kSplit ? fmaf(x[i] - addends.row_max, kLog2e, addends.addend)
                                     : fmaf(x[i], p.scale_log2e, addends.addend));
    grads[i] = x[i] * (C::kSplit ? grads[i] + addends.minus_delta : grads[i]);
  }
}

// Where a lane's gradients of the bias go, step after step, once they are summed over a work tile's rows.
template <class C>
class BiasGradient {
 public:
  SIDELONG_DEVICE BiasGradient(const Parameters& p, const WorkTile<C>& work) : p_(p) {
    const Tensor& gradient = p.gradients.pair_bias;
    const int query = work.warp_token + owned_token_of(lane(), 0);
    if (p.bias_sums != nullptr) {
      const std::int64_t tile = std::int64_t{work.plane} * p.schedule.steps * warps() + work.warp_token / kWarpTokens;
      to_ = p.bias_sums + WorkTile<C>::slab(p) * p.slab_floats + tile * kStepScores + lane();
    } else if (gradient) {
      const std::int64_t at =
          plane_offset(gradient, work.plane) + query * gradient.stride[3] + streamed_token_of(lane(), 0);
      to_ = static_cast<std::byte*>(gradient.data) + at * size_of(gradient.type);
    }
    to_ = kept_in_register(to_);
    queries_ = static_cast<int>(p.problem.queries) - query;
  }

  SIDELONG_DEVICE void add(int step, const Scores& values) const {
    if (p_.bias_sums != nullptr) {
      float* sums = static_cast<float*>(to_) + step * warps() * kStepScores;
#pragma unroll
      for (int i = 0; i < kLaneScores; ++i) cuda::add_to_global(sums + i * kWarpSize, values[i]);
    } else if (p_.gradients.pair_bias && (C::kFloat || p_.gradients.pair_bias.type == DataType::kFloat32)) {
      write<float2>(step, [&](int i) { return float2{values[i], values[i + 1]}; });
    } else if (p_.gradients.pair_bias) {
      write<std::uint32_t>(step, [&](int i) { return cuda::pack<typename C::T>(values[i], values[i + 1]); });
    }
  }

 private:
  SIDELONG_DEVICE std::int64_t warps() const {
    return ceil_div(static_cast<unsigned>(p_.problem.queries), kWarpTokens);
  }

  template <class Pair, class PairOf>
  SIDELONG_DEVICE void write(int step, PairOf pair_of) const {
    const Tensor& gradient = p_.gradients.pair_bias;
    Pair* upper = static_cast<Pair*>(to_) + step * (kStepTokens / 2);
    Pair* lower = upper + 4 * gradient.stride[3];
    const int keys = static_cast<int>(gradient.shape[4]) - step * kStepTokens;  // a multiple of 8
#pragma unroll
    for (int i = 0; i < kLaneScores; i += 2) {
      const int key = cuda::column_of(0, i);
      if (key < keys && 8 * side_of(i) < queries_) (side_of(i) == 0 ? upper : lower)[key / 2] = pair_of(i);
    }
  }

  const Parameters& p_;
  void* to_ = nullptr;
  int queries_;  // from this lane's upper one to the last
};

template <class C>
SIDELONG_DEVICE void find_dq(const Parameters& p) {
  for (unsigned sharer = WorkTile<C>::slab(p); sharer < p.schedule.sharers; sharer += p.schedule.slabs) {
    const WorkTile<C> work(p, sharer);
    const BiasGradient<C> bias_gradient(p, work);
    typename C::Owned q[C::kRows], grad_out[C::kRows];
    typename C::Features grad_q[C::kRows] = {};
    QueryAddends addends[C::kRows][2];
    work.for_each_row([&](int r) {
      q[r].open(p.problem.q, work.batch, work.row + r, work.head, work.warp_token);
      grad_out[r].open(p.gradients.out, work.batch, work.row + r, work.head, work.warp_token);
      addends[r][0] = work.owned_addends(p.query_addends, r, 0),
      addends[r][1] = work.owned_addends(p.query_addends, r, 1);
    });

    work.stream(p.problem.k, p.problem.v, [&](int step, const std::byte* stage) {
      Scores bias;
      Scores grad_bias;
      work.load_bias(bias, step, stage);
      work.for_each_row([&](int r) {
        Scores weights, grads;
        find_logits<C>(weights, p, q[r], work.tile(stage, 0, r), bias, work.streamed_masks(stage, r));
        differentiate<C>(weights, grads, p, grad_out[r], work.tile(stage, 1, r),
                         [&](int i) { return addends[r][side_of(i)]; });
#pragma unroll
        for (int i = 0; i < kLaneScores; ++i) grad_bias[i] = r == 0 ? grads[i] : grad_bias[i] + grads[i];
        C::add_weighted(grad_q[r], C::round(grads), work.tile(stage, 0, r));
      });
      bias_gradient.add(step, grad_bias);
    });

    if (p.gradients.q) {
      const float scale = p.problem.scale;
      work.for_each_row([&](int r) { work.global_tile(p.gradients.q, r).store(grad_q[r], scale, scale); });
    }
    __syncthreads();  // before the next work tile's copies
  }
}

template <class C>
SIDELONG_DEVICE void find_dkv(const Parameters& p) {
  const Problem& problem = p.problem;
  const WorkTile<C> work(p, WorkTile<C>::slab(p));
  typename C::Owned k[C::kRows], v[C::kRows];
  typename C::Features grad_k[C::kRows] = {}, grad_v[C::kRows] = {};
  float masks[C::kRows][2];
  float grad_masks[C::kRows][2] = {};
  work.for_each_row([&](int r) {
    k[r].open(problem.k, work.batch, work.row + r, work.head, work.warp_token);
    v[r].open(problem.v, work.batch, work.row + r, work.head, work.warp_token);
    masks[r][0] = work.owned_addends(p.key_addends, r, 0), masks[r][1] = work.owned_addends(p.key_addends, r, 1);
  });

  work.stream(problem.q, p.gradients.out, [&](int step, const std::byte* stage) {
    Scores bias;
    work.load_bias(bias, step, stage);
    work.for_each_row([&](int r) {
      Scores weights, grads;
      const auto* addends = work.template streamed_addends<QueryAddends>(stage, r);
      find_logits<C>(weights, p, k[r], work.tile(stage, 0, r), bias, [&](int i) { return masks[r][side_of(i)]; });
      differentiate<C>(weights, grads, p, v[r], work.tile(stage, 1, r),
                       [&](int i) { return addends[cuda::column_of(0, i)]; });
      C::add_weighted(grad_v[r], C::round(weights), work.tile(stage, 1, r));
      C::add_weighted(grad_k[r], C::round(grads), work.tile(stage, 0, r));
      if (p.mask_sums == nullptr) return;
      float added[2] = {};
#pragma unroll
      for (int i = 0; i < kLaneScores; ++i) added[side_of(i)] += grads[i];
      grad_masks[r][0] += added[0], grad_masks[r][1] += added[1];
    });
  });

  work.for_each_row([&](int r) {
    if (p.gradients.k) work.global_tile(p.gradients.k, r).store(grad_k[r], problem.scale, problem.scale);
    if (p.gradients.v) work.global_tile(p.gradients.v, r).store(grad_v[r], 1, 1);
    if (p.mask_sums == nullptr) return;
    const float upper = cuda::sum_across(grad_masks[r][0], kQuad);
    const float lower = cuda::sum_across(grad_masks[r][1], kQuad);
    const int side = lane() % kQuad;
    const int key = work.warp_token + cuda::token_of(lane(), side);
    if (side >= 2 || key >= problem.keys) return;
    p.mask_sums[((work.batch * problem.rows + work.row + r) * problem.heads + work.head) * problem.keys + key] =
        side == 0 ? upper : lower;
  });
}

template <class C>
__global__ __launch_bounds__(C::kThreads, C::kBlocks) void backward_kernel(const __grid_constant__ Parameters p) {
  if constexpr (C::kOwnsKeys) {
    find_dkv<C>(p);
  } else {
    find_dq<C>(p);
  }
}

}  // namespace sidelong::pair::sm80
