// Deals tiles to the warpgroups of a persistent grid. It is plain arithmetic, so the host can test it.
//
// The tiles come in equal sets. Those of one set stream the same data, so a block should take several of them at once.
// A work tile is what a block takes at once: one tile for each of its warpgroups, or fewer. Block b takes the work
// tiles b, b + blocks and so on.
#pragma once

#include <algorithm>

#include "core/arithmetic.h"

namespace sidelong::cuda {

struct DealtTile {
  unsigned set;
  unsigned tile;  // within the set
  int groups;     // how many warpgroups of the work tile have a tile
  int split;      // if not 0, the warpgroups from this one on have tiles of the next set
};

// A set's tiles are cut into nearly equal parts, and a work tile is one part.
class WithinSets {
 public:
  WithinSets() = default;
  WithinSets(unsigned sets, unsigned set_tiles, int groups)
      : set_tiles_(set_tiles), parts_(ceil_div(set_tiles, groups)), work_tiles_(sets * parts_) {}

  SIDELONG_HOST_DEVICE unsigned work_tiles() const { return work_tiles_; }
  unsigned parts() const { return parts_; }

  // Some parts have a tile fewer than others. After this, a block meets the next part in each round, which evens that
  // out.
  void rotate_parts(unsigned blocks) { rotation_ = parts_ + 1 - blocks % parts_; }

  // A warpgroup with no tile gets the last one's.
  SIDELONG_HOST_DEVICE DealtTile deal(unsigned work_tile, unsigned group, unsigned blocks) const {
    const unsigned set = work_tile / parts_;
    const unsigned part = (work_tile + set * parts_ / blocks * rotation_ % parts_) % parts_;
    const unsigned longer_parts = set_tiles_ % parts_;
    const unsigned fewest = set_tiles_ / parts_;
    const unsigned groups = fewest + (part < longer_parts ? 1 : 0);
    return {set, part * fewest + std::min(part, longer_parts) + std::min(group, groups - 1), static_cast<int>(groups),
            0};
  }

 private:
  unsigned set_tiles_ = 0;
  unsigned parts_ = 0;
  unsigned work_tiles_ = 0;
  unsigned rotation_ = 0;
};

// A work tile takes the next tiles even if they straddle two sets, so no warpgroup idles when a set's tiles do not
// divide among them. The work tiles of the last round share what is left equally.
class AcrossSets {
 public:
  AcrossSets() = default;
  AcrossSets(unsigned sets, unsigned set_tiles, int groups, int most_blocks)
      : set_tiles_(set_tiles),
        all_tiles_(sets * set_tiles),
        full_groups_(std::min<unsigned>(groups, set_tiles + 1)),  // of two sets at most
        full_work_tiles_(all_tiles_ / (full_groups_ * most_blocks) * most_blocks) {
    const unsigned left = all_tiles_ - full_work_tiles_ * full_groups_;
    last_groups_ = std::max(ceil_div(left, most_blocks), 1U);
    work_tiles_ = full_work_tiles_ + ceil_div(left, static_cast<int>(last_groups_));
  }

  SIDELONG_HOST_DEVICE unsigned work_tiles() const { return work_tiles_; }

  // A warpgroup with no tile gets the last one's.
  SIDELONG_HOST_DEVICE DealtTile deal(unsigned work_tile, unsigned group) const {
    const unsigned full = std::min(work_tile, full_work_tiles_);
    const unsigned first = full * full_groups_ + (work_tile - full) * last_groups_;
    const unsigned groups = std::min(work_tile < full_work_tiles_ ? full_groups_ : last_groups_, all_tiles_ - first);
    const unsigned in_first_set = set_tiles_ - first % set_tiles_;
    const unsigned own = first + std::min(group, groups - 1);
    return {own / set_tiles_, own % set_tiles_, static_cast<int>(groups),
            in_first_set < groups ? static_cast<int>(in_first_set) : 0};
  }

 private:
  unsigned set_tiles_ = 0;
  unsigned all_tiles_ = 0;
  unsigned full_groups_ = 0;
  unsigned full_work_tiles_ = 0;
  unsigned last_groups_ = 0;
  unsigned work_tiles_ = 0;
};

}  // namespace sidelong::cuda
