// What the three sweeps are given, and how a block lays out its shared memory.
#pragma once

#include <cuda.h>

#include "cuda/device.h"
#include "pair_attention/problem.h"
#include "pair_attention/sm90/config.h"
#include "pair_attention/sm90/terms.cuh"

namespace sidelong::pair::sm90 {

inline constexpr int kTileScores = cuda::kTileTokens * cuda::kTileTokens;

// The bias as [planes][streamed tiles][owned tiles][4096], each tile in the order of a warpgroup's registers.
// It keeps the caller's width, being half of the sweeps' traffic from L2. A float32 tile is multiplied by
// log2(e); in a 16-bit one, a thread's word i holds its elements i and i + 16.
struct PackedBias {
  std::byte* data = nullptr;
  int tile_bytes = 0;  // 0 when there is no bias
};

// A set is some rows of one head. Sets count through the inner heads first, then the inner batch, the groups of rows,
// the remaining heads and the remaining batch. An item is one block's work, a tile of a set for each warpgroup, and
// block b takes items b, b + grid and so on.
struct Schedule {
  unsigned items;
  // Where an item may straddle two sets, each takes the next tiles. Those of the last round share what is left.
  unsigned all_tiles;
  unsigned full_items;
  unsigned full_groups;
  unsigned last_groups;
  // Elsewhere, a set's tiles are cut into blocks, which rotate in each round as some have a tile fewer than others.
  unsigned tile_blocks;
  unsigned rotation;
  unsigned inner_heads;
  unsigned inner_batch;
  unsigned row_groups;
  unsigned outer_heads;
};

// Shared memory: a header and four rings.
//   owned slot:  for each row, [tensors][groups] tiles, then [groups] tiles of terms (backward only)
//   result slot: one row's [results][groups] tiles, then each query's shift and sum (forward only)
//   stage:       [2 tensors][rows] tiles, then [rows] tiles of terms
//   bias slot:   one tile; the groups take the slots in turn
template <Sweep S, int Dim, bool WideBias>
struct Layout {
  static constexpr Sweep kSweep = S;
  static constexpr int kDim = Dim;
  static constexpr bool kWideBias = WideBias;
  static constexpr int kGroups = block_shape(S, Dim).groups;
  static constexpr int kRows = block_shape(S, Dim).rows;
  static constexpr int kThreads = (kGroups + 1) * cuda::kGroupThreads;
  // The warp that writes the queries' terms falls behind if it spills.
  static constexpr int kProducerRegisters = kGroups == 3 ? 32 : S == Sweep::kQueries ? 56 : 40;
  static constexpr int kConsumerRegisters = kGroups == 3 ? 160 : S == Sweep::kQueries ? 224 : 232;
  static constexpr bool kBackward = S != Sweep::kForward;
  static constexpr int kResults = S == Sweep::kKeys ? 2 : 1;

  static constexpr int kAlignment = 1024;  // of a tile, for its swizzle
  static constexpr int kTileBytes = cuda::kTileTokens * Dim * 2;
  static constexpr int kOwnedTensors = kBackward ? 2 : 1;
  static constexpr int kOwnedTensorBytes = kGroups * kTileBytes;
  static constexpr int kOwnedTermsAt = kOwnedTensors * kOwnedTensorBytes;
  static constexpr int kOwnedRowBytes = kOwnedTermsAt + (kBackward ? kGroups * kTermsTileBytes : 0);
  static constexpr int kOwnedBytes = kRows * kOwnedRowBytes;
  static constexpr int kSumsAt = kResults * kOwnedTensorBytes;
  static constexpr int kResultBytes = kSumsAt + (kBackward ? 0 : 2 * kAlignment);
  static constexpr int kStreamedTensorBytes = kRows * kTileBytes;
  static constexpr int kStreamedTermsAt = 2 * kStreamedTensorBytes;
  static constexpr int kStageBytes = kStreamedTermsAt + kRows * kTermsTileBytes;
  static constexpr int kBiasTileBytes = kTileScores * (WideBias ? 4 : 2);

  // Each ring gets the fewest slots that work, and what is left goes first where it helps most. An owned row is given
  // back after its last step, so with three rows or more the next item's has time to come without a second slot.
  static constexpr int kFewestResults = kBackward ? 1 : kRows;
  static constexpr int kRoom = kSharedBytes - kAlignment - kOwnedBytes - kFewestResults * kResultBytes -
                               3 * kStageBytes - kGroups * kBiasTileBytes;
  // An item with tiles of two sets takes two stages at a time, and the next two need a few steps to come.
  static constexpr bool kStraddles = !kBackward && kRows >= 3 && kRoom >= kStageBytes + kBiasTileBytes;
  // With four rows, a tile of the bias has time to come, and a row's results would wait for the last row's to leave.
  static constexpr int kRoomForBias =
      kRoom - kStraddles * kStageBytes - (kBackward && kRows == 4 && kRoom >= kResultBytes) * kResultBytes;
  static constexpr int kBiasSlots = kGroups + std::min(kGroups, kRoomForBias / kBiasTileBytes);
  static constexpr int kRoomAfterBias = kRoom - (kBiasSlots - kGroups) * kBiasTileBytes;
  static constexpr int kOwnedSlots = kRows < 3 && kRoomAfterBias >= kOwnedBytes ? 2 : 1;
  static constexpr int kRoomAfterOwned = kRoomAfterBias - (kOwnedSlots - 1) * kOwnedBytes;
  static constexpr int kResultSlots = kBackward && kRows > 1 && kRoomAfterOwned >= kResultBytes ? 2 : kFewestResults;

  static constexpr int kOwnedAt = kAlignment;
  static constexpr int kResultsAt = kOwnedAt + kOwnedSlots * kOwnedBytes;
  static constexpr int kStagesAt = kResultsAt + kResultSlots * kResultBytes;
  // No tile of terms may come last: memcheck takes one, which is read twice, for twice its size.
  static constexpr int kBiasAt = kSharedBytes - kBiasSlots * kBiasTileBytes;
  static constexpr int kStages = (kBiasAt - kStagesAt) / kStageBytes >= 4 ? 4 : 3;

  static_assert(kRoom >= 0 && (!kStraddles || kStages == 4));
};

// Some of 32 adjacent queries, for the exact path.
struct RedoEntry {
  Query first;
  unsigned lanes;
};

// The part that the caller of a sweep fills. The tensors of `problem` and `gradients` are aligned, and
// gradients.out already has the gate applied.
struct SweepArguments {
  Problem problem;
  Gradients gradients;
  Encoder encoder;
  TermsArray queries;  // backward only
  TermsArray keys;
  TileRange* ranges;
  PackedBias bias;

  Offsets offsets;
  RedoEntry* redo_entries;  // forward: [as many as a block can list][blocks]
  float* bias_sums;         // queries: [slabs] of PackedBias's layout in float32, zeroed; may be null
  int slabs;                // queries: if not 0, one block alone adds to each tile of each slab
  float* mask_sums;         // keys: [batch][rows][heads][keys], zeroed; may be null
  bool writes_terms;        // queries: no job has filled `queries`
  bool second_sweep;        // it starts once the first has written any terms, and waits for nothing else
  int most_blocks;          // unless there are slabs
};

struct SweepParameters : SweepArguments {
  CUtensorMap owned[2];
  CUtensorMap streamed[2];
  CUtensorMap results[2];  // forward, the second is the gate; owning queries, it is the output
  bool wanted[2];
  Schedule schedule;
  int owned_tiles;
  int streamed_tiles;
  unsigned slab_blocks;  // how many blocks share a slab
  std::int64_t slab_tiles;
  float scale_log2e;
};

// Defined in launch.cuh, and instantiated in one file for each type and padded head size.
template <class T, int Dim>
void launch_sweep(Sweep sweep, const SweepArguments& arguments, const cuda::Queue& queue);

}  // namespace sidelong::pair::sm90
