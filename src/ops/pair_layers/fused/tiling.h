// How the fused kernels divide a strip. A tile is up to 64 consecutive pairs of one row, so that in every tensor its
// pairs are evenly spaced.
#pragma once

#include <bit>

#include "ops/pair_layers/pairs.h"

namespace sidelong::layers {

inline constexpr int kTilePairs = 64;
// The kernels count a band's pairs, and a strip's warps, in 32 bits. With one column each pair is a tile.
inline constexpr std::int64_t kMostFusedPairs = 1 << 30, kMostFusedStripPairs = 1 << 28;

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
      : first_pair_(static_cast<int>(strip.first())),
        first_(index_of(band, strip.first())),
        count_(index_of(band, strip.first() + strip.count()) - first_),
        first_row_(static_cast<int>(band.first_row)),
        columns_(static_cast<int>(band.columns)),
        real_rows_(static_cast<int>(z.shape[1])),
        real_columns_(static_cast<int>(z.shape[2])),
        rows_(band.rows),
        tiles_in_row_(ceil_div(band.columns, kTilePairs)) {}

  SIDELONG_HOST_DEVICE int count() const { return count_; }

  SIDELONG_HOST_DEVICE TilePlace operator[](int index) const {
    unsigned rest = first_ + index;
    const int column = tiles_in_row_.divide(rest) * kTilePairs;
    const auto pair = static_cast<int>(rest * columns_ + column - first_pair_);
    const int row = first_row_ + rows_.divide(rest);
    const bool exists = index < count_;
    return {static_cast<int>(rest),
            row,
            column,
            pair,
            exists ? columns_ - column : 0,
            exists && row < real_rows_ ? real_columns_ - column : 0};
  }

 private:
  // Like Divisor, for numbers below 2^31, in a fifth of its instructions.
  class SmallDivisor {
   public:
    explicit SmallDivisor(std::uint64_t by)
        : by_(by), shift_(std::bit_width(by - 1)), factor_((((1ULL << shift_) - by) << 32) / by + 1) {}

    SIDELONG_HOST_DEVICE int divide(unsigned& x) const {
      const unsigned whole = x;
      x = (static_cast<unsigned>(std::uint64_t{x} * factor_ >> 32) + x) >> shift_;
      return static_cast<int>(whole - x * by_);
    }

   private:
    unsigned by_, shift_, factor_;
  };

  static int index_of(const Band& band, std::int64_t pair) {
    return static_cast<int>(pair / band.columns * ceil_div(band.columns, kTilePairs) +
                            pair % band.columns / kTilePairs);
  }

  int first_pair_, first_, count_, first_row_, columns_, real_rows_, real_columns_;
  SmallDivisor rows_, tiles_in_row_;
};

}  // namespace sidelong::layers
