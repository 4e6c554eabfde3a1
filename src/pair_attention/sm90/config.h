// The shapes of the Hopper kernels' blocks.
#pragma once

#include "pair_attention/cuda/sweep.h"

namespace sidelong::pair::sm90 {

inline constexpr int kMaxDim = 64;

struct BlockShape {
  int groups;  // consumer warpgroups, each owning 64 tokens; they share the streamed tiles
  int rows;    // rows that each of them works on; these share the bias tile
};

// More of either saves traffic from L2. Registers bound both: a thread has 160 with three groups and 232
// with two, and every row costs it dim / 2 for each accumulator. A spill nearly doubles the time.
constexpr BlockShape block_shape(Sweep sweep, int dim, bool one_row) {
  BlockShape shape{};
  switch (sweep) {
    case Sweep::kForward:
      shape = dim <= 32 ? BlockShape{3, 3} : BlockShape{3, 1};
      break;
    case Sweep::kQueries:
      shape = {2, dim <= 32 ? 4 : 2};
      break;
    case Sweep::kKeys:
      shape = {2, 64 / dim};
      break;
  }
  return {shape.groups, one_row ? 1 : shape.rows};
}

inline constexpr int kSharedBytes = 227 * 1024;  // the most that a block can have
inline constexpr int kMaxStages = 8;

}  // namespace sidelong::pair::sm90
