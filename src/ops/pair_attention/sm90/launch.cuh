// Finds the instance of a main kernel that a plan names, makes its tensor maps, and launches it.
#pragma once

#include "cuda/runtime.cuh"
#include "ops/pair_attention/sm90/backward.cuh"
#include "ops/pair_attention/sm90/forward.cuh"
#include "ops/pair_attention/sm90/kernel.cuh"

namespace sidelong::pair::sm90 {

template <class L>
void make_tensor_maps(Parameters& p) {
  const Problem& problem = p.problem;
  const Gradients& g = p.gradients;
  using Pair = std::array<const Tensor*, 2>;
  const Pair query_side{&problem.q, &g.out};
  const Pair key_side{&problem.k, &problem.v};
  constexpr bool kOwnsKeys = L::kKernel == Kernel::kDkv;
  const Pair owned = kOwnsKeys ? key_side : query_side;
  const Pair streamed = kOwnsKeys ? query_side : key_side;
  const Pair results = kOwnsKeys ? Pair{&g.k, &g.v} : Pair{L::kBackward ? &g.q : &problem.out};
  const Box tile{1, kTileTokens, L::kDim};
  for (int t = 0; t < 2; ++t) {
    if (t < L::kOwnedTensors) p.owned[t] = make_tensor_map(*owned[t], tile);
    p.streamed[t] = make_tensor_map(*streamed[t], {L::kRows, kTileTokens, L::kDim});
    p.wanted[t] = t < L::kResults && *results[t];
    if (p.wanted[t]) p.results[t] = make_tensor_map(*results[t], tile);
  }
  if (!L::kBackward && problem.gate) p.extra = make_tensor_map(problem.gate, tile);
  if (p.finds_delta) p.extra = make_tensor_map(problem.out, tile);
}

template <AttentionHooks Hooks>
void launch_with(Parameters& p, const Queue& queue) {
  using L = typename Hooks::L;
  make_tensor_maps<L>(p);
  launch(attention_kernel<Hooks>,
         {.blocks = p.blocks, .threads = L::kThreads, .shared_bytes = kHopperSharedBytes, .dependent = true}, queue, p);
}

template <class T, int Dim, bool WideBias>
void launch_for_bias(Parameters& p, const Queue& queue) {
  const auto backward = [&]<Kernel K>(const float* sums) {
    (sums != nullptr ? launch_with<Backward<T, Dim, WideBias, K, true>>
                     : launch_with<Backward<T, Dim, WideBias, K, false>>)(p, queue);
  };
  if (p.kernel == Kernel::kForward) launch_with<Forward<T, Dim, WideBias>>(p, queue);
  if (p.kernel == Kernel::kDq) backward.template operator()<Kernel::kDq>(p.bias_sums);
  if (p.kernel == Kernel::kDkv) backward.template operator()<Kernel::kDkv>(p.mask_sums);
}

template <class T, int Dim>
void launch_kernel_for(Parameters& parameters, const Queue& queue) {
  (parameters.has_wide_bias() ? launch_for_bias<T, Dim, true> : launch_for_bias<T, Dim, false>)(parameters, queue);
}

}  // namespace sidelong::pair::sm90
