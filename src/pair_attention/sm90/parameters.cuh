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

// An item is one block's work: some rows of one head, and a few tiles of tokens. Items count through the
// blocks of tiles first, then the inner heads, the inner batch, the groups of rows, the remaining heads and
// the remaining batch. Block b takes items b, b + grid and so on.
struct Schedule {
  unsigned items;
  unsigned tile_blocks;
  unsigned inner_heads;
  unsigned inner_batch;
  unsigned row_groups;
  unsigned outer_heads;
};

// Shared memory: a header, a ring of owned slots, and a ring of stages.
//   owned slot: [tensors][rows][groups] tiles, then [groups][rows] tiles of terms (backward only)
//   stage:      [2 tensors][rows] tiles, [rows] tiles of terms, [groups] tiles of the bias
template <Sweep S, int Dim, int Groups, int Rows>
struct Layout {
  static constexpr Sweep kSweep = S;
  static constexpr int kDim = Dim;
  static constexpr int kGroups = Groups;
  static constexpr int kRows = Rows;
  static constexpr int kThreads = (kGroups + 1) * cuda::kGroupThreads;
  static constexpr bool kBackward = S != Sweep::kForward;

  static constexpr int kHeaderBytes = 1024;  // keeps the tiles aligned for their swizzle
  static constexpr int kTileBytes = cuda::kTileTokens * Dim * 2;
  static constexpr int kOwnedTensors = kBackward ? 2 : 1;
  static constexpr int kOwnedTensorBytes = kRows * kGroups * kTileBytes;
  static constexpr int kOwnedTermsAt = kOwnedTensors * kOwnedTensorBytes;
  static constexpr int kRowsTermsBytes = kRows * kTermsTileBytes;
  static constexpr int kOwnedBytes = kOwnedTermsAt + (kBackward ? kGroups * kRowsTermsBytes : 0);
  static constexpr int kStreamedTensorBytes = kRows * kTileBytes;
  static constexpr int kStreamedTermsAt = 2 * kStreamedTensorBytes;
  static constexpr int kBiasAt = kStreamedTermsAt + kRowsTermsBytes;

  static_assert(kHeaderBytes + kOwnedBytes + 2 * (kBiasAt + kGroups * kTileScores * 4) <= kSharedBytes,
                "two stages must fit beside a float32 bias");
};

// The part that the caller of a sweep fills. The tensors of `problem` and `gradients` are aligned, and
// gradients.out already has the gate applied.
struct SweepArguments {
  Problem problem;
  Gradients gradients;
  TermsArray owned_terms;
  TermsArray streamed_terms;
  PackedBias bias;

  Offsets offsets;
  float* bias_sums;  // queries: [slabs] of PackedBias's layout in float32, zeroed; may be null
  int slabs;         // queries: if not 0, one block alone adds to each tile of each slab
  float* mask_sums;  // keys: [batch][rows][heads][keys], zeroed; may be null
};

struct SweepParameters : SweepArguments {
  CUtensorMap owned[2];
  CUtensorMap streamed[2];
  Schedule schedule;
  int owned_tiles;
  int streamed_tiles;
  int owned_slots;
  int stages;
  int stage_bytes;
  unsigned slab_blocks;  // how many blocks share a slab
  float scale_log2e;
};

// Defined in launch.cuh, and instantiated in one file for each type and padded head size.
template <class T, int Dim>
void launch_sweep(Sweep sweep, const SweepArguments& arguments, const cuda::Queue& queue);

}  // namespace sidelong::pair::sm90
