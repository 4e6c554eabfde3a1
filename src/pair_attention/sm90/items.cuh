// The warp that lists a block's items, and follows two items behind to store their results.
#pragma once

#include "cuda/overlap.cuh"
#include "pair_attention/sm90/shared_memory.cuh"

namespace sidelong::pair::sm90 {

template <class L>
SIDELONG_DEVICE void find_item(const SweepParameters& p, unsigned index, Place& place, Work& work) {
  const Schedule& s = p.schedule;
  // A block that has a strip of the bias's gradient to itself goes to and fro, as L2 keeps only the end of it.
  work.step = p.slabs > 0 && index / gridDim.x % 2 == 1 ? -1 : 1;
  const auto next_digit = [&index](unsigned radix) {
    const unsigned digit = index % radix;
    index /= radix;
    return static_cast<int>(digit);
  };
  unsigned block = next_digit(s.tile_blocks);
  block = (block + index * s.tile_blocks / gridDim.x * s.rotation % s.tile_blocks) % s.tile_blocks;
  const unsigned full_blocks = p.owned_tiles % s.tile_blocks;
  const unsigned fewest = p.owned_tiles / s.tile_blocks;
  place.tile = static_cast<int>(block * fewest + min(block, full_blocks));
  work.groups = static_cast<int>(fewest + (block < full_blocks ? 1 : 0));
  place.head = next_digit(s.inner_heads);
  place.batch = next_digit(s.inner_batch);
  place.row = next_digit(s.row_groups) * L::kRows;
  // An axis is wholly inner or wholly outer, so one of its two digits is zero.
  place.head += next_digit(s.outer_heads);
  place.batch += static_cast<int>(index);

  TileRange seen{INT_MAX, 0, INT_MAX};
#pragma unroll
  for (int r = 0; r < L::kRows; ++r) {
    const TileRange range = p.ranges[place.batch * p.keys.rows + place.row + r];
    seen = {min(seen.first, range.first), max(seen.end, range.end),
            place.row + r < p.problem.rows ? min(seen.first_masked, range.first_masked) : seen.first_masked};
  }
  // An item with nothing to see still takes one tile, which gives its zeros.
  if constexpr (L::kSweep == Sweep::kKeys) {
    work.first = 0;
    work.tiles = seen.first < place.tile + work.groups && place.tile < seen.end ? p.streamed_tiles : 1;
  } else {
    work.first = seen.end > 0 ? seen.first : 0;
    work.tiles = max(seen.end - work.first, 1);
    work.masked = work.first + work.tiles - seen.first_masked;
    if (work.step < 0) work.first += work.tiles - 1;
  }
  const auto plane = static_cast<int>(p.problem.bias_plane(place.batch, place.head));
  work.bias = p.problem.pair_bias ? (plane * p.streamed_tiles + work.first) * p.owned_tiles + place.tile : 0;
}

template <class L>
class ResultStore {
 public:
  SIDELONG_DEVICE explicit ResultStore(const SharedMemory<L>& shared) : shared_(shared) {}

  // Once the first item is listed.
  SIDELONG_DEVICE void start() {
    for (int r = 0; r < L::kResultSlots; ++r, shared_.results.advance()) offer_slot(shared_.items, r);
    shared_.results.parity = 0;
  }

  SIDELONG_DEVICE void store_item() {
    const SweepParameters& p = shared_.p;
    const auto at = record_at<Place>(shared_.place_at(shared_.items));
    const auto work = record_at<Work>(shared_.work_at(shared_.items));
    shared_.items.empty().sleep(shared_.items.parity);
    shared_.items.advance();
#pragma unroll 1
    for (int r = 0; r < L::kRows; ++r, shared_.results.advance()) {
      shared_.results.empty().wait(shared_.results.parity);
      const SharedAddress slot = shared_.base + shared_.result_offset();
      if (is_elected()) {
        publish_shared();
        for (int t = 0; t < L::kResults; ++t) {
#pragma unroll 1
          for (int g = 0; p.wanted[t] && g < work.groups; ++g) {
            store_box(slot + t * L::kOwnedTensorBytes + g * L::kTileBytes, p.results[t], at.batch, at.row + r, at.head,
                      at.token() + g * kTileTokens);
          }
        }
      }
      if constexpr (!L::kBackward) write_lse(slot + L::kSumsAt, at, at.row + r, work.groups);
      __syncwarp();
      if (is_elected()) wait_for_stores();
      offer_slot(shared_.items, r);
    }
  }

 private:
  // Every lane arrives, having read the sums. Forward, the slot will hold row r of `item`.
  SIDELONG_DEVICE void offer_slot(const typename SharedMemory<L>::Items& item, int r) const {
    const Barrier ready = shared_.results.full();
    const bool gated = !L::kBackward && shared_.p.problem.gate && record_at<Work>(shared_.work_at(item)).tiles > 0;
    if (!is_elected() || !gated) return ready.arrive();
    const auto at = record_at<Place>(shared_.place_at(item));
    ready.arrive_expecting(L::kOwnedTensorBytes);
    load_box(shared_.base + shared_.result_offset(), shared_.p.results[1], at.batch, at.row + r, at.head, at.token(),
             ready);
  }

  SIDELONG_DEVICE void write_lse(SharedAddress sums, const Place& at, int row, int groups) const {
    const Problem& problem = shared_.p.problem;
    if ((!problem.stats && !problem.lse) || row >= problem.rows) return;
    const int end = min(groups * kTileTokens, static_cast<int>(problem.queries) - at.token());
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x % kWarpSize); i < end; i += kWarpSize) {
      const float2 pair = record_at<float2>(sums + i * sizeof(float2));
      shared_.p.offsets.write_lse(problem, at.batch, row, at.head, at.token() + i, kLn2 * (pair.x + __log2f(pair.y)),
                                  0);
    }
  }

  SharedMemory<L> shared_;
};

// The last item is an empty one. A slot is free once its item has been stored.
template <class L>
SIDELONG_DEVICE void list_items(SharedMemory<L> shared) {
  constexpr unsigned kLead = 2;
  const SweepParameters& p = shared.p;
  const unsigned count = ceil_div(p.schedule.items - blockIdx.x, gridDim.x);
  ResultStore<L> store(shared);
  if (!p.second_sweep) wait_for_last_kernel();
  let_next_kernel_start();
  for (unsigned i = 0; i < count + kLead; ++i, shared.items.advance()) {
    if (i <= count && is_elected()) {
      Place place{};
      Work work{};
      if (i < count) find_item<L>(p, blockIdx.x + i * gridDim.x, place, work);
      record_at<Place>(shared.place_at(shared.items)) = place;
      record_at<Work>(shared.work_at(shared.items)) = work;
      shared.items.full().arrive();
    }
    __syncwarp();
    if (i == 0) store.start();
    if (i >= kLead) store.store_item();
  }
  if (blockIdx.x == gridDim.x - 1) wait_for_last_kernel();  // the others make way for blocks yet to start
}

}  // namespace sidelong::pair::sm90
