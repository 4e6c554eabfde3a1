// Turns a sweep's arguments into its schedule, rings and tensor maps, and launches it.
#pragma once

#include "cuda/runtime.cuh"
#include "pair_attention/sm90/backward.cuh"
#include "pair_attention/sm90/forward.cuh"

namespace sidelong::pair::sm90 {

// Blocks that run together take all heads, which lie side by side in memory, while the bias of all heads and
// its gradient stay in L2. Past this size they take one head at a time.
inline constexpr std::int64_t kCachedBiasBytes = 20 << 20;

template <class L>
void plan_rings(SweepParameters& p) {
  p.stage_bytes = L::kBiasAt + L::kGroups * p.bias.tile_bytes;
  const auto stages_beside = [&](int owned_slots) {
    return std::min(kMaxStages, (kSharedBytes - L::kHeaderBytes - owned_slots * L::kOwnedBytes) / p.stage_bytes);
  };
  // A second owned slot hides the start of an item, but a third stage matters more.
  p.owned_slots = stages_beside(2) >= std::min(3, stages_beside(1)) ? 2 : 1;
  p.stages = stages_beside(p.owned_slots);
}

// Returns the number of blocks.
template <class L>
unsigned plan_schedule(SweepParameters& p, int multiprocessors) {
  const Problem& problem = p.problem;
  Schedule& schedule = p.schedule;
  schedule.tile_blocks = ceil_div(p.owned_tiles, L::kGroups);
  schedule.row_groups = ceil_div(problem.rows, L::kRows);
  schedule.items = schedule.tile_blocks * schedule.row_groups * problem.heads * problem.batch;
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
    p.slab_blocks = std::min<unsigned>(schedule.items, multiprocessors);
  }
  schedule.outer_heads = problem.heads / schedule.inner_heads;
  return p.slab_blocks * std::max(p.slabs, 1);
}

template <class T, class L>
auto choose_instance(const SweepArguments& arguments) {
  if constexpr (L::kBackward) {
    const bool sums = arguments.bias_sums != nullptr || arguments.mask_sums != nullptr;
    return sums ? backward_sweep<T, L, true> : backward_sweep<T, L, false>;
  } else {
    return forward_sweep<T, L>;
  }
}

template <class T, int Dim, Sweep S, bool OneRow>
void launch_kernel(const SweepArguments& arguments, const Queue& queue) {
  constexpr BlockShape kShape = block_shape(S, Dim, OneRow);
  using L = Layout<S, Dim, kShape.groups, kShape.rows>;
  const auto kernel = choose_instance<T, L>(arguments);
  SweepParameters p{};
  static_cast<SweepArguments&>(p) = arguments;
  const Strided* query_side[] = {&p.problem.q, &p.gradients.out};
  const Strided* key_side[] = {&p.problem.k, &p.problem.v};
  const auto& owned = S == Sweep::kKeys ? key_side : query_side;
  const auto& streamed = S == Sweep::kKeys ? query_side : key_side;
  for (int t = 0; t < 2; ++t) {
    if (t < L::kOwnedTensors) p.owned[t] = make_tensor_map(*owned[t], {L::kRows, L::kGroups * kTileTokens, Dim});
    p.streamed[t] = make_tensor_map(*streamed[t], {L::kRows, kTileTokens, Dim});
  }
  p.owned_tiles = static_cast<int>(ceil_div(owned[0]->shape[3], kTileTokens));
  p.streamed_tiles = static_cast<int>(ceil_div(streamed[0]->shape[3], kTileTokens));
  p.scale_log2e = logit_scale(p.problem.scale) * kLog2e;
  plan_rings<L>(p);
  const unsigned blocks = plan_schedule<L>(p, queue.multiprocessors);
  launch(kernel, {blocks, L::kThreads, kSharedBytes}, queue, p);
}

template <class T, int Dim>
void launch_sweep(Sweep sweep, const SweepArguments& arguments, const Queue& queue) {
  const auto run = [&]<Sweep S>() {
    if (arguments.problem.rows == 1) {
      launch_kernel<T, Dim, S, true>(arguments, queue);
    } else {
      launch_kernel<T, Dim, S, false>(arguments, queue);
    }
  };
  if (sweep == Sweep::kForward) run.template operator()<Sweep::kForward>();
  if (sweep == Sweep::kQueries) run.template operator()<Sweep::kQueries>();
  if (sweep == Sweep::kKeys) run.template operator()<Sweep::kKeys>();
}

}  // namespace sidelong::pair::sm90
