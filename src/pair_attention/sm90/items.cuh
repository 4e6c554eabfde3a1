// The warp that lists a block's items, and follows two items behind to store their results. It may also write the terms
// of their queries.
#pragma once

#include "cuda/overlap.cuh"
#include "pair_attention/sm90/query_terms.cuh"
#include "pair_attention/sm90/results.cuh"

namespace sidelong::pair::sm90 {

// Lane g finds group g's tile and set, and all find how many groups have one.
template <class L>
SIDELONG_DEVICE void find_tile(const SweepParameters& p, unsigned index, unsigned& tile, unsigned& set, Work& work) {
  const Schedule& s = p.schedule;
  const auto own = [&](unsigned first) { return first + min(threadIdx.x % kWarpSize, work.groups - 1U); };
  if constexpr (L::kStraddles) {
    const unsigned full = min(index, s.full_items);
    const unsigned first = full * s.full_groups + (index - full) * s.last_groups;
    work.groups = static_cast<int>(min(index < s.full_items ? s.full_groups : s.last_groups, s.all_tiles - first));
    const auto in_first_set = static_cast<int>(p.owned_tiles - first % p.owned_tiles);
    work.split = in_first_set < work.groups ? in_first_set : 0;
    tile = own(first) % p.owned_tiles;
    set = own(first) / p.owned_tiles;
  } else {
    set = index / s.tile_blocks;
    const unsigned block = (index + set * s.tile_blocks / gridDim.x * s.rotation % s.tile_blocks) % s.tile_blocks;
    const unsigned full_blocks = p.owned_tiles % s.tile_blocks;
    const unsigned fewest = p.owned_tiles / s.tile_blocks;
    work.groups = static_cast<int>(fewest + (block < full_blocks ? 1 : 0));
    tile = own(block * fewest + min(block, full_blocks));
  }
}

template <class L>
SIDELONG_DEVICE Place find_place(const SweepParameters& p, unsigned index, Work& work) {
  const Schedule& s = p.schedule;
  unsigned tile = 0;
  unsigned set = 0;
  find_tile<L>(p, index, tile, set, work);
  const auto next_digit = [&set](unsigned radix) {
    const unsigned digit = set % radix;
    set /= radix;
    return static_cast<int>(digit);
  };
  Place place{.tile = static_cast<int>(tile)};
  place.head = next_digit(s.inner_heads);
  place.batch = next_digit(s.inner_batch);
  place.row = next_digit(s.row_groups) * L::kRows;
  // An axis is wholly inner or wholly outer, so one of its two digits is zero.
  place.head += next_digit(s.outer_heads);
  place.batch += static_cast<int>(set);
  return place;
}

// What an item's rows see between them.
template <class L>
SIDELONG_DEVICE TileRange find_range(const SweepParameters& p, const Place& place) {
  TileRange seen{INT_MAX, 0, INT_MAX, 0};
#pragma unroll
  for (int r = 0; r < L::kRows; ++r) {
    const TileRange range = p.ranges[place.batch * p.keys.rows + place.row + r];
    seen = {min(seen.first, range.first), max(seen.end, range.end),
            place.row + r < p.problem.rows ? min(seen.first_masked, range.first_masked) : seen.first_masked,
            seen.few | range.few};
  }
  return seen.over_warp();
}

// The tiles to stream. Only the first lane's work.bias counts. Returns whether a row has few keys.
template <class L>
SIDELONG_DEVICE bool find_work(const SweepParameters& p, unsigned index, const Place& place, Work& work) {
  const TileRange seen = find_range<L>(p, place);
  // A block that has a strip of the bias's gradient to itself goes to and fro, as L2 keeps only the end of it.
  work.step = p.slabs > 0 && index / gridDim.x % 2 == 1 ? -1 : 1;
  // An item with nothing to see still takes one tile, which gives its zeros.
  if constexpr (L::kSweep == Sweep::kKeys) {
    work.first = 0;
    work.tiles = __any_sync(kFullWarp, seen.first <= place.tile && place.tile < seen.end) != 0 ? p.streamed_tiles : 1;
  } else {
    work.first = seen.end > 0 ? seen.first : 0;
    work.tiles = max(seen.end - work.first, 1);
    work.masked = work.first + work.tiles - seen.first_masked;
    if (work.step < 0) work.first += work.tiles - 1;
  }
  work.bias = bias_position(p, place, work.first);
  return seen.few != 0;
}

// A pass ends with an empty item. The first of two has no shift, and ends early when an item is out of range. The
// second starts from that item, so a block wastes three at most. It also takes over at a row with few keys, where it
// pays that a shift makes the largest weight exactly 1. A slot is free once its item has been stored.
template <class T, int Passes, class L>
SIDELONG_DEVICE void list_items(SharedMemory<L> shared) {
  constexpr unsigned kLead = 2;
  const SweepParameters& p = shared.p;
  const unsigned count = ceil_div(p.schedule.items - blockIdx.x, gridDim.x);
  ResultStore<T, L> store(shared);
  TermsWriter<T, L> terms(shared);
  unsigned first = 0;
#pragma unroll 1
  for (int pass = 0; pass < Passes; ++pass) {
    const bool unshifted = pass + 1 < Passes;
    unsigned end = count;
    unsigned failed = count;
    for (unsigned i = first; i < end + kLead; ++i) {
      if (i <= end) {
        Place place{};
        Work work{};
        if (i < end) {
          const unsigned index = blockIdx.x + i * gridDim.x;
          place = find_place<L>(p, index, work);
          if constexpr (L::kSweep == Sweep::kQueries) {
            // The first item's terms do not wait for the jobs, which find the ranges.
            if (p.writes_terms) terms.write(place, work.groups, i > 0 && find_range<L>(p, place).end == 0);
          }
          if (i == 0 && !p.second_sweep) wait_for_last_kernel();
          if (i == (writes_terms<L>(p) ? count - 1 : 0)) let_next_kernel_start();  // once the terms are written
          const bool few_keys = find_work<L>(p, index, place, work);
          if (few_keys && unshifted) work = {}, end = i, failed = i;
        }
        if (lane() < work.groups) shared.place(shared.items, lane()) = place;
        if (lane() == 0) shared.work(shared.items) = work;
        shared.items.full().arrive();
        shared.items.advance();
      }
      __syncwarp();
      if (i == first) store.start_pass();
      if (i >= first + kLead && !store.store_item(unshifted)) {
        failed = min(failed, i - kLead);
        end = min(end, i + 1);
      }
    }
    store.end_pass();
    first = failed;
    if (first < count) wait_until_stored();
  }
  if constexpr (!L::kBackward) RedoList<L>(shared).close();
  if (blockIdx.x == gridDim.x - 1) wait_for_last_kernel();  // the others make way for blocks yet to start
}

}  // namespace sidelong::pair::sm90
