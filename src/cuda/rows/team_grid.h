// The launch of a kernel whose teams (team.cuh) each take a row.
#pragma once

#include <algorithm>
#include <bit>

#include "core/arithmetic.h"
#include "cuda/grid.h"

namespace sidelong::cuda {

// Two such blocks fit on a multiprocessor at 64 registers a thread, so one can load while the other reduces.
inline constexpr int kMaxTeamThreads = 512;

// Teams of at least `threads` threads, or as many as fit in `most_blocks` blocks, for `rows` rows.
inline Grid team_grid(std::int64_t rows, int threads, int most_blocks, int block_threads = kMaxTeamThreads) {
  constexpr int kUsualBlockThreads = 128;
  const int blocks = std::min(most_blocks, ceil_div(threads, block_threads));
  threads = std::min(block_threads, ceil_div(threads, blocks));
  threads = threads <= kWarpSize ? static_cast<int>(std::bit_ceil<unsigned>(threads)) : round_up(threads, kWarpSize);
  const int teams = std::max(1, kUsualBlockThreads / threads);
  return {.blocks = ceil_div(rows, teams),
          .threads = threads,
          .threads_y = teams,
          .blocks_y = blocks,
          .clustered = blocks > 1};
}

}  // namespace sidelong::cuda
