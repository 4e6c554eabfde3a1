// Turns a sweep's arguments into its schedule, rings and tensor maps, and launches it.
#pragma once

#include "cuda/runtime.cuh"
#include "pair_attention/sm90/backward.cuh"
#include "pair_attention/sm90/forward.cuh"

namespace sidelong::pair::sm90 {

// Blocks that run together take all heads, which lie side by side in memory, while the bias of all heads and
// its gradient stay in L2. Past this size they take one head at a time.
inline constexpr std::int64_t kCachedBiasBytes = 20 << 20;

// Returns the number of blocks.
template <class L>
unsigned plan_schedule(SweepParameters& p) {
  const Problem& problem = p.problem;
  Schedule& schedule = p.schedule;
  schedule.tile_blocks = ceil_div(p.owned_tiles, L::kGroups);
  schedule.row_groups = ceil_div(problem.rows, L::kRows);
  const unsigned sets = schedule.row_groups * problem.heads * problem.batch;
  schedule.items = schedule.tile_blocks * sets;
  if constexpr (L::kStraddles) {
    const unsigned groups = schedule.full_groups = std::min(L::kGroups, p.owned_tiles + 1);  // of two sets at most
    schedule.all_tiles = sets * p.owned_tiles;
    schedule.full_items = schedule.all_tiles / (groups * p.most_blocks) * p.most_blocks;
    const unsigned left = schedule.all_tiles - schedule.full_items * groups;
    schedule.last_groups = std::max(ceil_div(left, p.most_blocks), 1U);
    schedule.items = schedule.full_items + ceil_div(left, static_cast<int>(schedule.last_groups));
  }
  if (p.slabs > 0) {
    // The grid is a multiple of the number of bias strips, so a block meets the same strip in all its items.
    schedule.inner_heads = problem.bias_heads();
    schedule.inner_batch = problem.bias_batch();
    p.slab_blocks = schedule.tile_blocks * problem.bias_planes();
  } else {
    const std::int64_t tile_bytes = p.bias.tile_bytes + (p.bias_sums != nullptr ? kTileScores * sizeof(float) : 0);
    const bool cached = problem.bias_heads() * p.owned_tiles * p.streamed_tiles * tile_bytes <= kCachedBiasBytes;
    schedule.inner_heads = cached ? problem.heads : 1;
    schedule.inner_batch = 1;
    p.slab_blocks = std::min<unsigned>(schedule.items, p.most_blocks);
  }
  // A block then meets the next block of tiles in each round.
  if (p.slabs == 0) schedule.rotation = schedule.tile_blocks + 1 - p.slab_blocks % schedule.tile_blocks;
  schedule.outer_heads = problem.heads / schedule.inner_heads;
  return p.slab_blocks * std::max(p.slabs, 1);
}

template <class Kernel>
void launch_kernel(const SweepArguments& arguments, const Queue& queue) {
  using L = typename Kernel::L;
  SweepParameters p{};
  static_cast<SweepArguments&>(p) = arguments;
  const Problem& problem = p.problem;
  const Gradients& g = p.gradients;
  using Pair = std::array<const Strided*, 2>;
  const Pair query_side{&problem.q, &g.out};
  const Pair key_side{&problem.k, &problem.v};
  constexpr bool kOwnsKeys = L::kSweep == Sweep::kKeys;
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
  if (!L::kBackward && problem.gate) p.results[1] = make_tensor_map(problem.gate, tile);
  if (p.writes_terms) p.results[1] = make_tensor_map(problem.out, tile);
  p.owned_tiles = tiles_of(owned[0]->shape[3]);
  p.streamed_tiles = tiles_of(streamed[0]->shape[3]);
  p.slab_tiles = problem.bias_planes() * p.owned_tiles * p.streamed_tiles;
  p.scale_log2e = logit_scale(problem.scale) * kLog2e;
  const unsigned blocks = plan_schedule<L>(p);
  launch(sweep_kernel<Kernel>, {.blocks = blocks, .threads = L::kThreads, .shared_bytes = kSharedBytes, .early = true},
         queue, p);
}

template <class T, int Dim, bool WideBias>
void launch_for_bias(Sweep sweep, const SweepArguments& arguments, const Queue& queue) {
  const auto backward = [&]<Sweep S>(const float* sums) {
    (sums != nullptr ? launch_kernel<BackwardSweep<T, Dim, WideBias, S, true>>
                     : launch_kernel<BackwardSweep<T, Dim, WideBias, S, false>>)(arguments, queue);
  };
  if (sweep == Sweep::kForward) launch_kernel<ForwardSweep<T, Dim, WideBias>>(arguments, queue);
  if (sweep == Sweep::kQueries) backward.template operator()<Sweep::kQueries>(arguments.bias_sums);
  if (sweep == Sweep::kKeys) backward.template operator()<Sweep::kKeys>(arguments.mask_sums);
}

template <class T, int Dim>
void launch_sweep(Sweep sweep, const SweepArguments& arguments, const Queue& queue) {
  const bool wide = arguments.bias.tile_bytes != kTileScores * sizeof(T);
  (wide ? launch_for_bias<T, Dim, true> : launch_for_bias<T, Dim, false>)(sweep, arguments, queue);
}

}  // namespace sidelong::pair::sm90
