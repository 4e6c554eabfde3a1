// The main loop of every fused kernel, and its launch. Thread blocks are persistent, and take the tiles in turn. Each
// warp owns 16 pairs of a tile, from their loads to their stores. The warps share only the weights, which the family's
// engine keeps in shared memory.
#pragma once

#include "cuda/runtime.cuh"
#include "ops/pair_layers/fused/attention.cuh"
#include "ops/pair_layers/fused/multiplication.cuh"
#include "ops/pair_layers/fused/transition.cuh"

namespace sidelong::layers {

template <DataType Type>
using ElementOf = std::conditional_t<Type == DataType::kFloat16, cuda::Half, cuda::BFloat16>;

// What a tile reads first. It is fetched into L2 a tile ahead, and a kernel fetches its later inputs as it starts.
SIDELONG_DEVICE const PairTensor& first_input(const Fused& step) { return step.z; }
SIDELONG_DEVICE const Matrix& first_input(const AttentionTail& step) { return step.attended; }
SIDELONG_DEVICE const PairTensor& first_input(const AttentionTailBackward& step) { return step.grad_out; }

template <class T, int Width, int Warps, class Step, class Engine>
SIDELONG_DEVICE void run_tiles(const Step& step, int warp, Engine& engine) {
  constexpr int kPairs = Warps * TileShape::kWarpPairs;
  const std::int64_t stride = std::int64_t{gridDim.x} * kPairs;
  for (std::int64_t start = std::int64_t{blockIdx.x} * kPairs; start < step.pairs.count(); start += stride) {
    const std::int64_t first = start + warp * TileShape::kWarpPairs;
    const auto& input = first_input(step);
    WarpTile<T>(step.pairs, first + stride).rows(input).prefetch(static_cast<int>(input.shape[input.kRank - 1]));
    engine.begin_tile();
    apply<Width / kPanel>(step, WarpTile<T>(step.pairs, first), engine);
  }
}

// Calls launch(the step, the number of thread blocks).
template <Family Kernels, DataType Type, int Width, class Launch>
void with_grid(const FusedStep& step, const cuda::Queue& queue, const Launch& launch) {
  std::visit(
      [&]<class Step>(const Step& each) {
        // Its planes would be float32, so the plan gives float16's multiplication to the row kernels.
        if constexpr (Type != DataType::kFloat16 || !Step::kName.starts_with("multiplication")) {
          constexpr TileShape kShape = kTileShape<Kernels, Width, Step>;
          const std::int64_t tiles = ceil_div(each.pairs.count(), kShape.pairs());
          launch(each, std::min<std::int64_t>(tiles, kShape.blocks_together * queue.multiprocessors));
        }
      },
      step);
}

}  // namespace sidelong::layers
