// Which tiles a work tile must stream. Tiles of keys that the mask hides from all its rows are skipped at either end.
#pragma once

#include "ops/pair_attention/sm90/shared_memory.cuh"

namespace sidelong::pair::sm90 {

// The tiles of keys that any row of any group sees. The whole warp calls it.
template <class L>
SIDELONG_DEVICE TileRange find_range(const Parameters& p, const TileCoord& coord) {
  TileRange seen{INT_MAX, 0, INT_MAX, 0};
#pragma unroll
  for (int r = 0; r < L::kRows; ++r) {
    const TileRange range = p.ranges[coord.batch * p.keys.rows + coord.row + r];
    seen = {min(seen.first, range.first), max(seen.end, range.end),
            coord.row + r < p.problem.rows ? min(seen.first_masked, range.first_masked) : seen.first_masked,
            seen.few | range.few};
  }
  return range_over_warp(seen);
}

// Fills in the rest of `work`, whose `bias` counts only in the first lane. Returns whether a row has few keys.
template <class L>
SIDELONG_DEVICE bool find_streamed_tiles(const Parameters& p, unsigned index, const TileCoord& coord, WorkTile& work) {
  const TileRange seen = find_range<L>(p, coord);
  // A block that has a strip of the bias's gradient to itself goes to and fro, as L2 keeps only the end of it.
  work.direction = p.slabs > 0 && index / gridDim.x % 2 == 1 ? -1 : 1;
  // A work tile with nothing to see still streams one tile, which gives its zeros.
  if constexpr (L::kKernel == Kernel::kDkv) {
    work.first = 0;
    work.tiles = __any_sync(kFullWarp, seen.first <= coord.tile && coord.tile < seen.end) != 0 ? p.streamed_tiles : 1;
  } else {
    work.first = seen.end > 0 ? seen.first : 0;
    work.tiles = max(seen.end - work.first, 1);
    work.masked = work.first + work.tiles - seen.first_masked;
    if (work.direction < 0) work.first += work.tiles - 1;
  }
  work.bias = bias_position(p, coord, work.first);
  return seen.few != 0;
}

}  // namespace sidelong::pair::sm90
