// Which tokens each warpgroup owns in each work tile.
#pragma once

#include "cuda/pipeline/tile_scheduler.h"
#include "ops/pair_attention/sm90/config.h"

namespace sidelong::pair::sm90 {

// Where a warpgroup's 64 owned tokens are. It has them in several rows, from `row` on.
struct alignas(16) TileCoord {
  int batch;
  int head;
  int row;
  int tile;

  SIDELONG_HOST_DEVICE int token() const { return tile * cuda::kTileTokens; }
};

// The tile scheduler's sets are here one head in a few rows, and a set's tiles are those of its owned tokens. Sets
// count through the inner heads first, then the inner batch, the runs of rows, the remaining heads and the remaining
// batch. Blocks that run at the same time have nearby sets, so that order decides what they share in L2.
struct Schedule {
  unsigned work_tiles = 0;
  cuda::AcrossSets across;  // for a Layout that straddles
  cuda::WithinSets within;  // for any other
  unsigned inner_heads = 1;
  unsigned inner_batch = 1;
  unsigned row_groups = 1;
  unsigned outer_heads = 1;

  template <class L>
  SIDELONG_HOST_DEVICE cuda::DealtTile deal(unsigned work_tile, unsigned group, unsigned blocks) const {
    return L::kStraddles ? across.deal(work_tile, group) : within.deal(work_tile, group, blocks);
  }

  template <class L>
  SIDELONG_HOST_DEVICE TileCoord coord_of(const cuda::DealtTile& dealt) const {
    unsigned set = dealt.set;
    const auto next_digit = [&set](unsigned radix) {
      const unsigned digit = set % radix;
      set /= radix;
      return static_cast<int>(digit);
    };
    const int head = next_digit(inner_heads);
    const int batch = next_digit(inner_batch);
    const int row = next_digit(row_groups) * L::kRows;
    const int outer_head = next_digit(outer_heads);
    // An axis is wholly inner or wholly outer, so one of its two digits is zero.
    return {batch + static_cast<int>(set), head + outer_head, row, static_cast<int>(dealt.tile)};
  }
};

}  // namespace sidelong::pair::sm90
