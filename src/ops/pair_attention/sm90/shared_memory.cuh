// What the warps of a block tell each other: its work tiles, and which slots of its rings are full.
#pragma once

#include "cuda/arch/tma.cuh"
#include "cuda/arch/warpgroup.cuh"
#include "cuda/pipeline/ring.cuh"
#include "ops/pair_attention/sm90/parameters.cuh"

namespace sidelong::pair::sm90 {

using namespace cuda;  // NOLINT(google-build-using-namespace)

// What the scheduler warp tells the others about a work tile. Each group's TileCoord follows it in shared memory.
struct alignas(16) WorkTile {
  int groups;     // that have tokens; the others sit it out
  int tiles;      // to stream; 0 in the empty work tile that ends an attempt
  int masked;     // forward: how many of the last ones may have a mask that is not zero
  int split;      // if not 0, the groups from this one on have the next set, so each streamed tile takes two stages
  int first;      // the streamed tile to start from
  int direction;  // to the next: 1 or -1
  int bias;       // the position of the first group's first tile in a PackedBias
};

inline constexpr int kLoaders = 3;  // threads, one for each ring of inputs

template <class L>
SIDELONG_DEVICE bool finds_delta(const Parameters& p) {
  return L::kKernel == Kernel::kDq && p.finds_delta;
}

// Whether what a kernel reads once may be the first to leave L2. Otherwise the next kernel may find it there.
template <class L>
SIDELONG_DEVICE bool reads_last(const Parameters& p) {
  return L::kBackward ? L::kKernel == Kernel::kDkv || p.finds_delta : !p.problem.stats;
}

// Where an element lies in a tile, in bytes.
template <int Dim>
SIDELONG_DEVICE unsigned swizzled(unsigned token, unsigned channel) {
  const unsigned plain = 2 * (token * Dim + channel);
  return plain ^ (plain / 8 & (2 * Dim - 16));
}

// The position of a group's tile in a PackedBias.
SIDELONG_DEVICE int bias_position(const Parameters& p, const TileCoord& at, int streamed_tile) {
  const auto plane = static_cast<int>(p.problem.bias_plane(at.batch, at.head));
  return p.problem.pair_bias ? (plane * p.streamed_tiles + streamed_tile) * p.owned_tiles + at.tile : 0;
}

// One thread's position in each ring. Two rings are unusual:
// - A stage is full only when its tiles of the bias have come too. So the bias ring uses only its "empty" barriers.
// - Consumers write the results, so a result slot is "full" when they may write to it, and "empty" when they have. In
//   the forward kernel, a full one holds the gate.
template <class L>
struct SharedMemory {
  using WorkRing = Ring<4>;
  static constexpr int kRingBytes = 6 * WorkRing::kPartBytes;
  static constexpr int kWorkTilesAt = 6 * kRingBytes;
  static constexpr int kWorkTileBytes = sizeof(WorkTile) + L::kGroups * sizeof(TileCoord);
  static constexpr int kConstantAddendsAt = kWorkTilesAt + 4 * kWorkTileBytes;  // eight tokens, all the same
  static_assert(std::max(L::kOwnedSlots* L::kRows, L::kBiasSlots) <= 6 &&
                kConstantAddendsAt + 8 * sizeof(Addends) <= L::kOwnedAt);

  const Parameters& p;
  SharedAddress base;
  WorkRing work_tiles{base};
  Ring<L::kOwnedSlots, L::kRows> owned{base + kRingBytes};
  Ring<L::kStages> stages{base + 2 * kRingBytes};
  Ring<L::kBiasSlots> bias{base + 3 * kRingBytes};
  Ring<L::kResultSlots> results{base + 4 * kRingBytes};
  Ring<L::kResultSlots> outputs{base + 5 * kRingBytes};  // dQ: the same slots, while DeltaWriter has them

  SIDELONG_DEVICE WorkTile& work(const WorkRing& at) const {
    return record_at<WorkTile>(base + kWorkTilesAt + at.slot * kWorkTileBytes);
  }
  SIDELONG_DEVICE TileCoord& coord(const WorkRing& at, int group) const {
    return reinterpret_cast<TileCoord*>(&work(at) + 1)[group];
  }
  // Forward only, in place of the barriers of `outputs`.
  SIDELONG_DEVICE SharedAddress redo_marks() const { return outputs.barriers; }
  SIDELONG_DEVICE int owned_offset() const { return L::kOwnedAt + owned.slot * L::kOwnedBytes; }
  SIDELONG_DEVICE int stage_offset() const { return L::kStagesAt + stages.slot * L::kStageBytes; }
  SIDELONG_DEVICE int bias_offset() const { return L::kBiasAt + bias.slot * L::kBiasTileBytes; }
  SIDELONG_DEVICE int result_offset() const { return L::kResultsAt + results.slot * L::kResultBytes; }
};

}  // namespace sidelong::pair::sm90
