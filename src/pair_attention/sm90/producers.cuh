// The last warpgroup of a block. One warp lists the items, and one thread of each other warp fills a ring, so that none
// waits for a slot of another's. After the last item they complete one more stage, as consumers look a stage ahead.
#pragma once

#include "pair_attention/sm90/items.cuh"

namespace sidelong::pair::sm90 {

template <class L, class Load>
SIDELONG_DEVICE void for_each_item(SharedMemory<L>& shared, Load load) {
  for (;; shared.items.advance()) {
    shared.items.wait_until_full();
    const auto place = record_at<Place>(shared.place_at(shared.items));
    const auto work = record_at<Work>(shared.work_at(shared.items));
    if (work.tiles == 0) return;
    shared.items.empty().arrive();
    load(place, work);
  }
}

template <class L>
SIDELONG_DEVICE void load_owned(SharedMemory<L> shared) {
  const SweepParameters& p = shared.p;
  const TermsArray& terms = L::kSweep == Sweep::kKeys ? p.keys : p.queries;
  // Four rows of q and dO that wait in L2 for a whole item would push the bias's gradient out of it.
  constexpr bool kPrefetch = L::kOwnedSlots == 1 && (L::kSweep != Sweep::kQueries || L::kRows < 4);
  for (int t = 0; t < L::kOwnedTensors; ++t) prefetch_map(p.owned[t]);
  for_each_item(shared, [&](const Place& at, const Work& work) {
#pragma unroll 1
    for (int r = 0; kPrefetch && r < L::kRows; ++r) {
      for (int t = 0; t < L::kOwnedTensors; ++t) prefetch_box(p.owned[t], at.batch, at.row + r, at.head, at.token());
    }
#pragma unroll 1
    for (int r = 0; r < L::kRows; ++r) {
      const SharedAddress row = shared.base + shared.owned_offset() + r * L::kOwnedRowBytes;
      const Barrier full = shared.owned.full(r);
      r == 0 ? shared.owned.empty().sleep(shared.owned.parity ^ 1) : shared.owned.wait_until_empty(r);
      full.arrive_expecting(L::kOwnedTermsAt + (L::kBackward ? work.groups * kTermsTileBytes : 0));
      for (int t = 0; t < L::kOwnedTensors; ++t) {
        load_box(row + t * L::kOwnedTensorBytes, p.owned[t], at.batch, at.row + r, at.head, at.token(), full);
      }
#pragma unroll 1
      for (int g = 0; L::kBackward && g < work.groups; ++g) {
        load_bytes(row + L::kOwnedTermsAt + g * kTermsTileBytes, terms.tile(at.batch, at.head, at.tile + g, at.row + r),
                   kTermsTileBytes, full);
      }
    }
    shared.owned.advance();
  });
}

template <class L>
SIDELONG_DEVICE void load_stages(SharedMemory<L> shared) {
  const SweepParameters& p = shared.p;
  const TermsArray& terms = L::kSweep == Sweep::kKeys ? p.queries : p.keys;
  for (const CUtensorMap& map : p.streamed) prefetch_map(map);
  for_each_item(shared, [&](const Place& at, const Work& work) {
    const Terms* from = terms.tile(at.batch, at.head, work.first, at.row);
#pragma unroll 1
    for (int i = 0, tile = work.first; i < work.tiles; ++i, tile += work.step, shared.stages.advance()) {
      const SharedAddress stage = shared.base + shared.stage_offset();
      const Barrier full = shared.stages.full();
      shared.stages.wait_until_empty();
      full.arrive_expecting(L::kStageBytes);
      for (int t = 0; t < 2; ++t) {
        load_box(stage + t * L::kStreamedTensorBytes, p.streamed[t], at.batch, at.row, at.head, tile * kTileTokens,
                 full);
      }
      load_bytes(stage + L::kStreamedTermsAt, from, L::kRows * kTermsTileBytes, full);
      from += std::int64_t{work.step * terms.rows} * kTileTokens;
    }
  });
  shared.stages.wait_until_empty();
  shared.stages.full().arrive();
}

// With no bias, the slots keep their zeros.
template <class L>
SIDELONG_DEVICE void load_bias(SharedMemory<L> shared) {
  const SweepParameters& p = shared.p;
  for_each_item(shared, [&](const Place& /*at*/, const Work& work) {
    const int bytes = work.groups * p.bias.tile_bytes;
    const std::byte* from = p.bias.data + std::int64_t{work.bias} * p.bias.tile_bytes;
#pragma unroll 1
    for (int tile = 0; tile < work.tiles; ++tile, shared.bias.advance(), shared.stages.advance()) {
      shared.bias.wait_until_empty();
      shared.stages.full().arrive_expecting(bytes);
      if (bytes > 0) load_bytes(shared.base + shared.bias_offset(), from, bytes, shared.stages.full());
      from += std::int64_t{work.step * p.owned_tiles} * p.bias.tile_bytes;
    }
  });
  shared.bias.wait_until_empty();
  shared.stages.full().arrive();
}

template <class L>
SIDELONG_DEVICE void produce(const SharedMemory<L>& shared) {
  const int warp = __shfl_sync(kFullWarp, group_thread() / kWarpSize, 0);
  if (warp == 0) return list_items(shared);
  if (!is_elected()) return;
  if (warp == 1) load_owned(shared);
  if (warp == 2) load_stages(shared);
  if (warp == 3) load_bias(shared);
}

}  // namespace sidelong::pair::sm90
