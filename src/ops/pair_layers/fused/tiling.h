// How the fused kernels divide a strip. A tile is up to 64 consecutive pairs of one row, so that in every tensor its
// pairs are evenly spaced.
#pragma once

#include "ops/pair_layers/pairs.h"

namespace sidelong::layers {

inline constexpr int kTilePairs = 64;
// The kernels count a strip's pairs and warps in 32 bits, and with one column each pair is a tile.
inline constexpr std::int64_t kMostFusedStripPairs = 1 << 28;

// Where the tile with this pair of a band starts.
inline std::int64_t tile_start(const Band& band, std::int64_t pair) { return pair - pair % band.columns % kTilePairs; }

struct TilePlace {
  int batch, row, column;
  int pair;        // within the strip
  int pairs_left;  // in the row, pads included; none past the strip's last tile
  int real_left;
};

class Tiling {
 public:
  // The strip starts and ends where tiles do.
  Tiling(const PairTensor& z, const Band& band, const Pairs& strip)
      : first_pair_(strip.first()),
        first_(index_of(band, strip.first())),
        count_(static_cast<int>(index_of(band, strip.first() + strip.count()) - first_)),
        first_row_(static_cast<int>(band.first_row)),
        columns_(static_cast<int>(band.columns)),
        real_rows_(static_cast<int>(z.shape[1])),
        real_columns_(static_cast<int>(z.shape[2])),
        rows_(band.rows),
        tiles_in_row_(ceil_div(band.columns, kTilePairs)) {}

  SIDELONG_HOST_DEVICE int count() const { return count_; }

  SIDELONG_HOST_DEVICE TilePlace operator[](int index) const {
    std::int64_t rest = first_ + index;
    const int column = static_cast<int>(tiles_in_row_.divide(rest)) * kTilePairs;
    const auto pair = static_cast<int>(rest * columns_ + column - first_pair_);
    const int row = first_row_ + static_cast<int>(rows_.divide(rest));
    const bool exists = index < count_;
    return {static_cast<int>(rest),
            row,
            column,
            pair,
            exists ? columns_ - column : 0,
            exists && row < real_rows_ ? real_columns_ - column : 0};
  }

 private:
  static std::int64_t index_of(const Band& band, std::int64_t pair) {
    return pair / band.columns * ceil_div(band.columns, kTilePairs) + pair % band.columns / kTilePairs;
  }

  std::int64_t first_pair_, first_;
  int count_, first_row_, columns_, real_rows_, real_columns_;
  Divisor rows_, tiles_in_row_;
};

}  // namespace sidelong::layers
