// The scheduler warp. It lists its block's work tiles in shared memory, two ahead of the one whose results it stores.
#pragma once

#include "cuda/arch/dependent_launch.cuh"
#include "ops/pair_attention/sm90/delta.cuh"
#include "ops/pair_attention/sm90/epilogue.cuh"
#include "ops/pair_attention/sm90/streamed_tiles.cuh"

namespace sidelong::pair::sm90 {

// A block goes through its work tiles in an attempt, which ends with an empty one.
//
// The bfloat16 forward kernel has two Attempts. The first takes no row maximum, and ends early when the epilogue finds
// a sum out of range. The second starts from that work tile, so at most three are wasted. The second also takes over at
// a row with fewer than 16 visible keys, for accuracy: a row maximum makes the largest weight exactly 1, and few keys
// do not average its rounding away.
template <class T, int Attempts, class L>
class Scheduler {
 public:
  SIDELONG_DEVICE explicit Scheduler(const SharedMemory<L>& shared)
      : shared_(shared),
        epilogue_(shared),
        delta_(shared),
        count_(ceil_div(shared.p.schedule.work_tiles - blockIdx.x, gridDim.x)) {}

  SIDELONG_DEVICE void run() {
    unsigned first = 0;
#pragma unroll 1
    for (int attempt = 0; attempt < Attempts; ++attempt) {
      first = run_attempt(first, attempt + 1 < Attempts);
      if (first < count_) wait_until_stored();  // or a store of this attempt might land after one of the next
    }
    if constexpr (!L::kBackward) RedoMarks<T, L>(shared_).close();
    // A dependent kernel must not end before the previous one. One block sees to that, and the others make way.
    if (blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();
  }

 private:
  // With this lead and four records in the ring, a record's slot is free by the time that it is written again.
  static constexpr unsigned kLead = 2;

  // Returns the first work tile that the next attempt must do.
  SIDELONG_DEVICE unsigned run_attempt(unsigned first, bool lacks_row_max) {
    unsigned end = count_;
    unsigned failed = count_;
    for (unsigned i = first; i < end + kLead; ++i) {
      if (i <= end) {
        TileCoord coord{};
        WorkTile work{};
        if (i < end && prepare(i, coord, work) && lacks_row_max) work = {}, end = i, failed = i;
        publish(coord, work);
      }
      __syncwarp();
      if (i == first) epilogue_.start_attempt();
      if (i >= first + kLead && !epilogue_.store_work_tile(blockIdx.x + (i - kLead) * gridDim.x, lacks_row_max)) {
        failed = min(failed, i - kLead);
        end = min(end, i + 1);
      }
    }
    epilogue_.end_attempt();
    return failed;
  }

  // Describes the block's work tile `i`. Lane g finds group g's coordinates. Returns whether a row has few keys.
  SIDELONG_DEVICE bool prepare(unsigned i, TileCoord& coord, WorkTile& work) {
    const Parameters& p = shared_.p;
    const unsigned index = blockIdx.x + i * gridDim.x;
    const DealtTile dealt = p.schedule.deal<L>(index, lane(), gridDim.x);
    coord = p.schedule.coord_of<L>(dealt);
    work.groups = dealt.groups;
    work.split = dealt.split;
    if constexpr (L::kKernel == Kernel::kDq) {
      // The first work tile's delta is found while the preprocess kernel still runs, so it cannot use the ranges of
      // keys.
      if (p.finds_delta) delta_.write(coord, work.groups, i > 0 && find_range<L>(p, coord).end == 0);
    }
    // The other warps read nothing until this work tile is published, so this wait covers them too.
    if (i == 0 && !p.follows_dq) wait_for_previous_kernel();
    // The dK/dV kernel reads the queries' addends, so it may not start until this block has written its last.
    if (i == (finds_delta<L>(p) ? count_ - 1 : 0)) launch_dependents();
    return find_streamed_tiles<L>(p, index, coord, work);
  }

  SIDELONG_DEVICE void publish(const TileCoord& coord, const WorkTile& work) {
    if (lane() < work.groups) shared_.coord(shared_.work_tiles, lane()) = coord;
    if (lane() == 0) shared_.work(shared_.work_tiles) = work;
    shared_.work_tiles.full().arrive();
    shared_.work_tiles.advance();
  }

  SharedMemory<L> shared_;
  Epilogue<T, L> epilogue_;
  DeltaWriter<T, L> delta_;
  unsigned count_;  // of the block's work tiles
};

}  // namespace sidelong::pair::sm90
