// The queries that a block of the forward kernel hands to the exact path. The epilogue marks them, and the consumers
// redo them once all results are in memory.
//
// Each row of a work tile has 32 bytes of marks. Bit b of byte l stands for the row's query 32 b + l.
#pragma once

#include "ops/pair_attention/sm90/shared_memory.cuh"

namespace sidelong::pair::sm90 {

template <class T, class L>
class RedoMarks {
 public:
  SIDELONG_DEVICE explicit RedoMarks(const SharedMemory<L>& shared) : p_(shared.p), closed_{shared.redo_marks()} {}

  SIDELONG_DEVICE void init() const { closed_.init(kWarpSize), first_marked() = kNone; }

  // The scheduler warp calls it for each row of every work tile that has a row maximum. `sums` has each query's row
  // maximum and sum.
  SIDELONG_DEVICE void mark(unsigned work_tile, int groups, int r, SharedAddress sums) const {
    unsigned bits = 0;
#pragma unroll 1
    for (int bit = 0; bit < groups * kTileTokens / kWarpSize; ++bit) {
      const float2 pair = record_at<float2>(sums + (bit * kWarpSize + lane()) * sizeof(float2));
      bits |= (needs_exact_path<T>(kLn2 * pair.x, pair.y) ? 1 : 0) << bit;
    }
    own_byte(work_tile, r) = bits;
    if (bits != 0) atomicMin(&first_marked(), work_tile);
  }

  SIDELONG_DEVICE void close() const {
    __syncwarp();
    if (first_marked() != kNone) wait_until_stored();
    closed_.arrive();
  }

  // Every consumer calls it. A group redoes its own queries, which have two bits. Two warps share each bit, and take
  // every other lane.
  SIDELONG_DEVICE void redo() const {
    closed_.sleep(0);
    const unsigned warp = threadIdx.x / kWarpSize;
    const unsigned bit = warp / 2;
    const unsigned group = bit * kWarpSize / kTileTokens;
    const bool is_own = lane() % 2 == warp % 2;
    for (unsigned work_tile = first_marked(); work_tile < p_.schedule.work_tiles; work_tile += gridDim.x) {
      const DealtTile dealt = p_.schedule.deal<L>(work_tile, group, gridDim.x);
      const TileCoord at = p_.schedule.coord_of<L>(dealt);
#pragma unroll 1
      for (int r = 0; r < L::kRows && group < dealt.groups && at.row + r < p_.problem.rows; ++r) {
        const Query query{at.batch, at.row + r, at.head, at.token() + static_cast<int>(bit % 2) * kWarpSize + lane()};
        const bool marked = (own_byte(work_tile, r) >> bit & 1) != 0;
        redo_exactly<T>(p_.problem, query, is_own && marked && query.index < p_.problem.queries);
      }
    }
  }

 private:
  static constexpr unsigned kNone = ~0U;

  // The block's first work tile with a mark. Earlier ones may have no bytes written.
  SIDELONG_DEVICE unsigned& first_marked() const { return record_at<unsigned>(closed_.at + sizeof(std::uint64_t)); }

  SIDELONG_DEVICE std::uint8_t& own_byte(unsigned work_tile, int r) const {
    return p_.redo_marks[(std::size_t{work_tile} * L::kRows + r) * kWarpSize + lane()];
  }

  const Parameters& p_;
  Barrier closed_;
};

}  // namespace sidelong::pair::sm90
