// The shapes of the Hopper kernels' blocks.
#pragma once

#include "pair_attention/cuda/sweep.h"

namespace sidelong::pair::sm90 {

inline constexpr int kMaxDim = 64;

struct BlockShape {
  int groups;  // consumer warpgroups, each owning 64 tokens; they share the streamed tiles
  int rows;    // rows that each of them works on; these share the bias tile
};

// More of either saves traffic from L2. Registers bound both: a thread has 160 with three groups and at most 232
// with two, and every row costs it dim / 2 for each accumulator. A spill in the loop nearly doubles the time.
constexpr BlockShape block_shape(Sweep sweep, int dim) {
  if (sweep == Sweep::kForward) return {3, dim <= 32 ? 3 : 1};
  if (sweep == Sweep::kQueries) return {2, dim <= 32 ? 4 : 2};
  return {2, 64 / dim};
}

inline constexpr int kSharedBytes = 227 * 1024;  // the most that a block can have

}  // namespace sidelong::pair::sm90
