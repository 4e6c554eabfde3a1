// The three loaders. Each is one thread of a warp of its own and fills one ring by TMA, so that none waits for a slot
// of another's. After an attempt's last work tile they complete one more stage, with no data, as consumers look a stage
// ahead.
#pragma once

#include "ops/pair_attention/sm90/shared_memory.cuh"

namespace sidelong::pair::sm90 {

// Calls load(work, coord) for each work tile of one attempt. coord(group) gives that group's TileCoord.
template <class L, class Load>
SIDELONG_DEVICE void for_each_work_tile(SharedMemory<L>& shared, Load load) {
  for (bool more = true; more; shared.work_tiles.advance()) {
    shared.work_tiles.wait_until_full();
    const WorkTile work = shared.work(shared.work_tiles);
    more = work.tiles > 0;
    if (more) load(work, [&](int group) { return shared.coord(shared.work_tiles, group); });
    shared.work_tiles.empty().arrive();
  }
}

template <class L>
SIDELONG_DEVICE void load_owned(SharedMemory<L>& shared) {
  const Parameters& p = shared.p;
  const AddendsArray<Addends>& addends = L::kKernel == Kernel::kDkv ? p.keys : p.queries;
  // Four rows of q and dO that wait in L2 for a whole work tile would push the bias's gradient out of it.
  constexpr bool kPrefetch = L::kOwnedSlots == 1 && (L::kKernel != Kernel::kDq || L::kRows < 4);
  for (int t = 0; t < L::kOwnedTensors; ++t) prefetch_map(p.owned[t]);
  for_each_work_tile(shared, [&](const WorkTile& work, auto coord) {
#pragma unroll 1
    for (int i = 0; kPrefetch && i < L::kRows * work.groups; ++i) {
      const TileCoord at = coord(i / L::kRows);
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
        const TileCoord at = coord(g);
        for (int t = 0; t < L::kOwnedTensors; ++t) {
          load_box(row + t * L::kOwnedTensorBytes + g * L::kTileBytes, p.owned[t], at.batch, at.row + r, at.head,
                   at.token(), full, reads_last<L>(p));
        }
        if constexpr (L::kBackward) {
          load_bytes(row + L::kOwnedAddendsAt + g * kAddendsTileBytes,
                     addends.tile(at.batch, at.head, at.tile, at.row + r), kAddendsTileBytes, full);
        }
      }
    }
    shared.owned.advance();
  });
}

template <class L>
SIDELONG_DEVICE void load_stages(SharedMemory<L>& shared) {
  const Parameters& p = shared.p;
  const AddendsArray<Addends>& addends = L::kKernel == Kernel::kDkv ? p.queries : p.keys;
  for (const CUtensorMap& map : p.streamed) prefetch_map(map);
  const bool once = reads_last<L>(p) && p.owned_tiles <= L::kGroups;
  // `others` groups have no use for it, and do not release it themselves.
  const auto load = [&](const TileCoord& at, int tile, int others) {
    const SharedAddress stage = shared.base + shared.stage_offset();
    const Barrier full = shared.stages.full();
    const Addends* from = addends.tile(at.batch, at.head, tile, at.row);
    shared.stages.claim(L::kStageBytes);
    for (int t = 0; t < 2; ++t) {
      load_box(stage + t * L::kStreamedTensorBytes, p.streamed[t], at.batch, at.row, at.head, tile * kTileTokens, full,
               once);
    }
    load_bytes(stage + L::kStreamedAddendsAt, from, L::kRows * kAddendsTileBytes, full);
    if (others > 0) shared.stages.empty().arrive_for(others * kGroupThreads);
    shared.stages.advance();
  };
  for_each_work_tile(shared, [&](const WorkTile& work, auto coord) {
    const bool split = L::kStraddles && work.split > 0;
#pragma unroll 1
    for (int i = 0, tile = work.first; i < work.tiles; ++i, tile += work.direction) {
      load(coord(0), tile, split ? L::kGroups - work.split : 0);
      if (split) load(coord(work.split), tile, work.split);
    }
  });
  shared.stages.wait_until_empty();
  shared.stages.full().arrive();
  shared.stages.advance();
}

// With no bias, the slots keep their zeros. This loader arrives at a stage's "full" barrier without waiting for its
// "empty" one. That is safe because the bias ring holds fewer streamed tiles than the stages do, so that stage's last
// fill is complete.
template <class L>
SIDELONG_DEVICE void load_bias(SharedMemory<L>& shared) {
  const Parameters& p = shared.p;
  const int bytes = p.bias.tile_bytes;
  const auto load = [&](const WorkTile& work, const int (&positions)[L::kGroups], int moved) {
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
  for_each_work_tile(shared, [&](const WorkTile& work, auto coord) {
    int positions[L::kGroups];
#pragma unroll
    for (int g = 0; g < L::kGroups; ++g) positions[g] = bias_position(p, coord(min(g, work.groups - 1)), work.first);
#pragma unroll 1
    for (int i = 0; i < work.tiles; ++i) load(work, positions, i * work.direction * p.owned_tiles);
  });
  load({}, {}, 0);
}

}  // namespace sidelong::pair::sm90
