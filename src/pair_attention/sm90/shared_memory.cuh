// What the warps of a block tell each other: its items, and which slots of its rings are full.
#pragma once

#include "cuda/hopper/tma.cuh"
#include "pair_attention/sm90/parameters.cuh"

namespace sidelong::pair::sm90 {

using namespace cuda;          // NOLINT(google-build-using-namespace)
using namespace cuda::hopper;  // NOLINT(google-build-using-namespace)

// Where a group's owned tokens start.
struct alignas(16) Place {
  int batch;
  int head;
  int row;
  int tile;

  SIDELONG_DEVICE int token() const { return tile * kTileTokens; }
};

struct alignas(16) Work {
  int groups;  // that have a tile
  int tiles;   // to stream; 0 in the item that ends a pass
  int masked;  // forward: how many of the last ones may have a mask that is not zero
  int split;   // if not 0, the groups from this one on have the next set, and the second stage of each pair
  int first;
  int step;  // 1 or -1
  int bias;  // the position of the first group's first tile in a PackedBias
};

inline constexpr int kLoaders = 3;

template <class L>
SIDELONG_DEVICE bool writes_terms(const SweepParameters& p) {
  return L::kSweep == Sweep::kQueries && p.writes_terms;
}

// Whether what a sweep reads once may be the first to leave L2. Otherwise the next sweep may find it there.
template <class L>
SIDELONG_DEVICE bool reads_last(const SweepParameters& p) {
  return L::kBackward ? L::kSweep == Sweep::kKeys || p.writes_terms : !p.problem.stats;
}

template <class Record>
SIDELONG_DEVICE Record& record_at(SharedAddress at) {
  return *static_cast<Record*>(__cvta_shared_to_generic(at));
}

// Where an element lies in a tile, in bytes.
template <int Dim>
SIDELONG_DEVICE unsigned swizzled(unsigned token, unsigned channel) {
  const unsigned plain = 2 * (token * Dim + channel);
  return plain ^ (plain / 8 & (2 * Dim - 16));
}

// The position of a group's tile in a PackedBias.
SIDELONG_DEVICE int bias_position(const SweepParameters& p, const Place& at, int streamed_tile) {
  const auto plane = static_cast<int>(p.problem.bias_plane(at.batch, at.head));
  return p.problem.pair_bias ? (plane * p.streamed_tiles + streamed_tile) * p.owned_tiles + at.tile : 0;
}

// Two rings are unusual. A stage is full only when its tile of the bias has come too, so the bias has no use for its
// "full" barriers. And a result slot is "full" when consumers may write to it, and "empty" when they have; forward, it
// then holds the gate.
template <class L>
struct SharedMemory {
  using Items = Ring<4>;
  static constexpr int kRingBytes = 6 * Items::kPartBytes;
  static constexpr int kItemsAt = 6 * kRingBytes;
  static constexpr int kItemBytes = sizeof(Work) + L::kGroups * sizeof(Place);
  static constexpr int kConstantTermsAt = kItemsAt + 4 * kItemBytes;  // eight tokens, all the same
  static_assert(std::max(L::kOwnedSlots* L::kRows, L::kBiasSlots) <= 6 &&
                kConstantTermsAt + 8 * sizeof(Terms) <= L::kOwnedAt);

  const SweepParameters& p;
  SharedAddress base;
  Items items{base};
  Ring<L::kOwnedSlots, L::kRows> owned{base + kRingBytes};
  Ring<L::kStages> stages{base + 2 * kRingBytes};
  Ring<L::kBiasSlots> bias{base + 3 * kRingBytes};
  Ring<L::kResultSlots> results{base + 4 * kRingBytes};
  Ring<L::kResultSlots> outputs{base + 5 * kRingBytes};  // the same slots, while TermsWriter has them

  SIDELONG_DEVICE Work& work(const Items& at) const { return record_at<Work>(base + kItemsAt + at.slot * kItemBytes); }
  SIDELONG_DEVICE Place& place(const Items& at, int group) const {
    return reinterpret_cast<Place*>(&work(at) + 1)[group];
  }
  SIDELONG_DEVICE int owned_offset() const { return L::kOwnedAt + owned.slot * L::kOwnedBytes; }
  SIDELONG_DEVICE int stage_offset() const { return L::kStagesAt + stages.slot * L::kStageBytes; }
  SIDELONG_DEVICE int bias_offset() const { return L::kBiasAt + bias.slot * L::kBiasTileBytes; }
  SIDELONG_DEVICE int result_offset() const { return L::kResultsAt + results.slot * L::kResultBytes; }
};

}  // namespace sidelong::pair::sm90
