// The two backward sweeps. Both recompute the weights P and the scores' gradient dS = P (dO v^T - delta).
//
//   owning queries:  owns (q, dO), streams (k, v):   dq += dS k,     dbias += dS
//   owning keys:     owns (k, v), streams (q, dO):   dk += dS^T q,   dv += P^T dO,   dmask += dS^T 1
#pragma once

#include "pair_attention/sm80/pipeline.cuh"

namespace sidelong::pair::sm80 {

// Turns `x`, from find_logits, into P, and finds dS. query(i) gives score i's terms.
template <class C, class Query>
SIDELONG_DEVICE void differentiate(Scores& x, Scores& grads, const Parameters& p, const typename C::Owned& owned,
                                   const std::byte* tile, Query query) {
#pragma unroll
  for (int i = 0; i < kLaneScores; ++i) grads[i] = C::kSplit ? 0 : query(i).minus_delta;
  C::template add_dot<C::kOwnsKeys>(grads, owned, tile);
#pragma unroll
  for (int i = 0; i < kLaneScores; ++i) {
    const QueryTerms terms = query(i);
    x[i] = cuda::fast_exp2(C::kSplit ? fmaf(x[i] - terms.shift, kLog2e, terms.addend)
                                     : fmaf(x[i], p.scale_log2e, terms.addend));
    grads[i] = x[i] * (C::kSplit ? grads[i] + terms.minus_delta : grads[i]);
  }
}

// Where a lane's gradients of the bias go, step after step, once they are summed over an item's rows.
template <class C>
class BiasGradient {
 public:
  SIDELONG_DEVICE BiasGradient(const Parameters& p, const Item<C>& item) : p_(p) {
    const Strided& gradient = p.gradients.pair_bias;
    const int query = item.warp_token + owned_token_of(lane(), 0);
    if (p.bias_sums != nullptr) {
      const std::int64_t tile = std::int64_t{item.plane} * p.schedule.steps * warps() + item.warp_token / kWarpTokens;
      to_ = p.bias_sums + Item<C>::slab(p) * p.slab_floats + tile * kStepScores + lane();
    } else if (gradient) {
      const std::int64_t at =
          plane_offset(gradient, item.plane) + query * gradient.stride[3] + streamed_token_of(lane(), 0);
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
    const Strided& gradient = p_.gradients.pair_bias;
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
SIDELONG_DEVICE void sweep_queries(const Parameters& p) {
  for (unsigned sharer = Item<C>::slab(p); sharer < p.schedule.sharers; sharer += p.schedule.slabs) {
    const Item<C> item(p, sharer);
    const BiasGradient<C> bias_gradient(p, item);
    typename C::Owned q[C::kRows], grad_out[C::kRows];
    typename C::Features grad_q[C::kRows] = {};
    QueryTerms terms[C::kRows][2];
    item.for_each_row([&](int r) {
      q[r].open(p.problem.q, item.batch, item.row + r, item.head, item.warp_token);
      grad_out[r].open(p.gradients.out, item.batch, item.row + r, item.head, item.warp_token);
      terms[r][0] = item.owned_terms(p.query_terms, r, 0), terms[r][1] = item.owned_terms(p.query_terms, r, 1);
    });

    item.stream(p.problem.k, p.problem.v, [&](int step, const std::byte* stage) {
      Scores bias;
      Scores grad_bias;
      item.load_bias(bias, step, stage);
      item.for_each_row([&](int r) {
        Scores weights, grads;
        find_logits<C>(weights, p, q[r], item.tile(stage, 0, r), bias, item.streamed_masks(stage, r));
        differentiate<C>(weights, grads, p, grad_out[r], item.tile(stage, 1, r),
                         [&](int i) { return terms[r][side_of(i)]; });
#pragma unroll
        for (int i = 0; i < kLaneScores; ++i) grad_bias[i] = r == 0 ? grads[i] : grad_bias[i] + grads[i];
        C::add_weighted(grad_q[r], C::round(grads), item.tile(stage, 0, r));
      });
      bias_gradient.add(step, grad_bias);
    });

    if (p.gradients.q) {
      const float scale = p.problem.scale;
      item.for_each_row([&](int r) { item.global_tile(p.gradients.q, r).store(grad_q[r], scale, scale); });
    }
    __syncthreads();  // before the next item's copies
  }
}

template <class C>
SIDELONG_DEVICE void sweep_keys(const Parameters& p) {
  const Problem& problem = p.problem;
  const Item<C> item(p, Item<C>::slab(p));
  typename C::Owned k[C::kRows], v[C::kRows];
  typename C::Features grad_k[C::kRows] = {}, grad_v[C::kRows] = {};
  float masks[C::kRows][2];
  float grad_masks[C::kRows][2] = {};
  item.for_each_row([&](int r) {
    k[r].open(problem.k, item.batch, item.row + r, item.head, item.warp_token);
    v[r].open(problem.v, item.batch, item.row + r, item.head, item.warp_token);
    masks[r][0] = item.owned_terms(p.key_terms, r, 0), masks[r][1] = item.owned_terms(p.key_terms, r, 1);
  });

  item.stream(problem.q, p.gradients.out, [&](int step, const std::byte* stage) {
    Scores bias;
    item.load_bias(bias, step, stage);
    item.for_each_row([&](int r) {
      Scores weights, grads;
      const auto* terms = item.template streamed_terms<QueryTerms>(stage, r);
      find_logits<C>(weights, p, k[r], item.tile(stage, 0, r), bias, [&](int i) { return masks[r][side_of(i)]; });
      differentiate<C>(weights, grads, p, v[r], item.tile(stage, 1, r),
                       [&](int i) { return terms[cuda::column_of(0, i)]; });
      C::add_weighted(grad_v[r], C::round(weights), item.tile(stage, 1, r));
      C::add_weighted(grad_k[r], C::round(grads), item.tile(stage, 0, r));
      if (p.mask_sums == nullptr) return;
      float added[2] = {};
#pragma unroll
      for (int i = 0; i < kLaneScores; ++i) added[side_of(i)] += grads[i];
      grad_masks[r][0] += added[0], grad_masks[r][1] += added[1];
    });
  });

  item.for_each_row([&](int r) {
    if (p.gradients.k) item.global_tile(p.gradients.k, r).store(grad_k[r], problem.scale, problem.scale);
    if (p.gradients.v) item.global_tile(p.gradients.v, r).store(grad_v[r], 1, 1);
    if (p.mask_sums == nullptr) return;
    const float upper = cuda::sum_across(grad_masks[r][0], kQuad);
    const float lower = cuda::sum_across(grad_masks[r][1], kQuad);
    const int side = lane() % kQuad;
    const int key = item.warp_token + cuda::token_of(lane(), side);
    if (side >= 2 || key >= problem.keys) return;
    p.mask_sums[((item.batch * problem.rows + item.row + r) * problem.heads + item.head) * problem.keys + key] =
        side == 0 ? upper : lower;
  });
}

template <class C>
__global__ __launch_bounds__(C::kThreads, C::kBlocks) void backward_sweep(const __grid_constant__ Parameters p) {
  if constexpr (C::kOwnsKeys) {
    sweep_keys<C>(p);
  } else {
    sweep_queries<C>(p);
  }
}

}  // namespace sidelong::pair::sm80
