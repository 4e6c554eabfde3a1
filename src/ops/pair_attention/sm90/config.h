// The shapes of the Hopper kernels' blocks.
#pragma once

#include "cuda/grid.h"
#include "ops/pair_attention/cuda/config.h"

namespace sidelong::pair::sm90 {

inline constexpr int kMaxDim = 64;

struct BlockShape {
  int groups;  // consumer warpgroups, each owning 64 tokens; they share the streamed tiles
  int rows;    // rows that each of them works on; these share the bias tile
};

// More of either saves traffic from L2. Registers bound both: a thread has 160 with three groups and at most 232
// with two, and every row costs it dim / 2 for each accumulator. A spill in the loop nearly doubles the time.
constexpr BlockShape block_shape(Kernel kernel, int dim) {
  if (kernel == Kernel::kForward) return {3, dim <= 32 ? 3 : 1};
  if (kernel == Kernel::kDq) return {2, dim <= 32 ? 4 : 2};
  return {2, 64 / dim};
}

inline constexpr int kTileScores = cuda::kTileTokens * cuda::kTileTokens;

// What is added to all of one token's scores, as eight bfloat16 values. addends.cuh draws them.
struct alignas(16) Addends {
  std::uint32_t words[4];
};

inline constexpr int kAddendsTileBytes = cuda::kTileTokens * sizeof(Addends);

}  // namespace sidelong::pair::sm90
