// The last warpgroup of a block. One warp lists the items, and one thread of each other warp fills a ring, so that none
// waits for a slot of another's. After a pass's last item they complete one more stage, as consumers look a stage
// ahead.
#pragma once

#include "pair_attention/sm90/items.cuh"

namespace sidelong::pair::sm90 {

// Calls load(work, place), where place(group) reads a group's.
template <class L, class Load>
SIDELONG_DEVICE void for_each_item(SharedMemory<L>& shared, Load load) {
  for (bool more = true; more; shared.items.advance()) {
    shared.items.wait_until_full();
    const Work work = shared.work(shared.items);
    more = work.tiles > 0;
    if (more) load(work, [&](int group) { return shared.place(shared.items, group); });
    shared.items.empty().arrive();
  }
}

template <class L>
SIDELONG_DEVICE void load_owned(SharedMemory<L>& shared) {
  const SweepParameters& p = shared.p;
  const TermsArray& terms = L::kSweep == Sweep::kKeys ? p.keys : p.queries;
  // Four rows of q and dO that wait in L2 for a whole item would push the bias's gradient out of it.
  constexpr bool kPrefetch = L::kOwnedSlots == 1 && (L::kSweep != Sweep::kQueries || L::kRows < 4);
  for (int t = 0; t < L::kOwnedTensors; ++t) prefetch_map(p.owned[t]);
  for_each_item(shared, [&](const Work& work, auto place) {
#pragma unroll 1
    for (int i = 0; kPrefetch && i < L::kRows * work.groups; ++i) {
      const Place at = place(i / L::kRows);
      for (int t = 0; t < L::kOwnedTensors; ++t)
        prefetch_box(p.owned[t], at.batch, at.row + i % L::kRows, at.head, at.token());
    }
#pragma unroll 1
    for (int r = 0; r < L::kRows; ++r) {
      const SharedAddress row = shared.base + shared.owned_offset() + r * L::kOwnedRowBytes;
      const Barrier full = shared.owned.full(r);
      r == 0 ? shared.owned.empty().sleep(shared.owned.parity ^ 1) : shared.owned.wait_until_empty(r);
      full.arrive_expecting(work.groups * (L::kOwnedRowBytes / L::kGroups));
#pragma unroll 1
      for (int g = 0; g < work.groups; ++g) {
        const Place at = place(g);
        for (int t = 0; t < L::kOwnedTensors; ++t) {
          load_box(row + t * L::kOwnedTensorBytes + g * L::kTileBytes, p.owned[t], at.batch, at.row + r, at.head,
                   at.token(), full, reads_last<L>(p));
        }
        if constexpr (L::kBackward) {
          load_bytes(row + L::kOwnedTermsAt + g * kTermsTileBytes, terms.tile(at.batch, at.head, at.tile, at.row + r),
                     kTermsTileBytes, full);
        }
      }
    }
    shared.owned.advance();
  });
}

template <class L>
SIDELONG_DEVICE void load_stages(SharedMemory<L>& shared) {
  const SweepParameters& p = shared.p;
  const TermsArray& terms = L::kSweep == Sweep::kKeys ? p.queries : p.keys;
  for (const CUtensorMap& map : p.streamed) prefetch_map(map);
  const bool once = reads_last<L>(p) && p.owned_tiles <= L::kGroups;
  // `others` groups have no use for it, and do not release it themselves.
  const auto load = [&](const Place& at, int tile, int others) {
    const SharedAddress stage = shared.base + shared.stage_offset();
    const Barrier full = shared.stages.full();
    const Terms* from = terms.tile(at.batch, at.head, tile, at.row);
    shared.stages.wait_until_empty();
    full.arrive_expecting(L::kStageBytes);
    for (int t = 0; t < 2; ++t) {
      load_box(stage + t * L::kStreamedTensorBytes, p.streamed[t], at.batch, at.row, at.head, tile * kTileTokens, full,
               once);
    }
    load_bytes(stage + L::kStreamedTermsAt, from, L::kRows * kTermsTileBytes, full);
    if (others > 0) shared.stages.empty().arrive_for(others * kGroupThreads);
    shared.stages.advance();
  };
  for_each_item(shared, [&](const Work& work, auto place) {
    const bool split = L::kStraddles && work.split > 0;
#pragma unroll 1
    for (int i = 0, tile = work.first; i < work.tiles; ++i, tile += work.step) {
      load(place(0), tile, split ? L::kGroups - work.split : 0);
      if (split) load(place(work.split), tile, work.split);
    }
  });
  shared.stages.wait_until_empty();
  shared.stages.full().arrive();
  shared.stages.advance();
}

// With no bias, the slots keep their zeros.
template <class L>
SIDELONG_DEVICE void load_bias(SharedMemory<L>& shared) {
  const SweepParameters& p = shared.p;
  const int bytes = p.bias.tile_bytes;
  const auto load = [&](const Work& work, const int (&positions)[L::kGroups], int moved) {
#pragma unroll
    for (int g = 0; g < L::kGroups; ++g, shared.bias.advance()) {
      const bool ends_stage = g + 1 == L::kGroups || (L::kStraddles && g + 1 == work.split);
      const Barrier full = shared.stages.full();
      const std::byte* from = p.bias.data + std::int64_t{positions[g] + moved} * bytes;
      shared.bias.wait_until_empty();
      if (g < work.groups && bytes > 0) {
        full.expect(bytes);
        load_bytes(shared.base + shared.bias_offset(), from, bytes, full);
      }
      if (ends_stage) full.arrive(), shared.stages.advance();
    }
  };
  for_each_item(shared, [&](const Work& work, auto place) {
    int positions[L::kGroups];
#pragma unroll
    for (int g = 0; g < L::kGroups; ++g) positions[g] = bias_position(p, place(min(g, work.groups - 1)), work.first);
#pragma unroll 1
    for (int i = 0; i < work.tiles; ++i) load(work, positions, i * work.step * p.owned_tiles);
  });
  load({}, {}, 0);
}

template <class T, int Passes, class L>
SIDELONG_DEVICE void produce(SharedMemory<L> shared) {
  const int warp = __shfl_sync(kFullWarp, group_thread() / kWarpSize, 0);
  if (warp == 0) return list_items<T, Passes>(shared);
  if (!is_elected()) return;
  const auto in_each_pass = [&](auto load) {
#pragma unroll 1
    for (int pass = 0; pass < Passes; ++pass) load();
  };
  if (warp == 1) return in_each_pass([&] { load_owned(shared); });
  if (warp == 2) return in_each_pass([&] { load_stages(shared); });
  in_each_pass([&] { load_bias(shared); });
}

}  // namespace sidelong::pair::sm90
