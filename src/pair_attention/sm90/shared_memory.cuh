// What the warps of a block tell each other: its items, and which slots of its rings are full.
#pragma once

#include "cuda/hopper/tma.cuh"
#include "pair_attention/sm90/parameters.cuh"

namespace sidelong::pair::sm90 {

using namespace cuda;          // NOLINT(google-build-using-namespace)
using namespace cuda::hopper;  // NOLINT(google-build-using-namespace)

// Where an item's owned tokens start.
struct alignas(16) Place {
  int batch;
  int head;
  int row;
  int tile;

  SIDELONG_DEVICE int token() const { return tile * kTileTokens; }
};

struct alignas(16) Work {
  int groups;  // that have a tile
  int tiles;   // to stream; 0 after the block's last item
  int masked;  // forward: how many of the last ones may have a mask that is not zero
  int first;
  int step;  // 1 or -1
  int bias;  // the position of the first tile in a PackedBias
};

inline constexpr int kLoaders = 3;

// Two rings are unusual. A stage is full only when its tile of the bias has come too, so the bias has no use for its
// "full" barriers. And a result slot is "full" when consumers may write to it, and "empty" when they have; forward, it
// then holds the gate.
template <class L>
struct SharedMemory {
  using Items = Ring<4>;
  static constexpr int kRingBytes = 8 * Items::kPartBytes;
  static constexpr int kItemsAt = 5 * kRingBytes;
  static constexpr int kItemBytes = sizeof(Place) + sizeof(Work);
  static constexpr int kConstantTermsAt = kItemsAt + 4 * kItemBytes;  // eight tokens, all the same
  static_assert(L::kOwnedSlots * L::kRows <= 8 && kConstantTermsAt + 8 * sizeof(Terms) <= L::kOwnedAt);

  const SweepParameters& p;
  SharedAddress base;
  Items items{base};
  Ring<L::kOwnedSlots, L::kRows> owned{base + kRingBytes};
  Ring<L::kStages> stages{base + 2 * kRingBytes};
  Ring<L::kBiasSlots> bias{base + 3 * kRingBytes};
  Ring<L::kResultSlots> results{base + 4 * kRingBytes};

  SIDELONG_DEVICE SharedAddress place_at(const Items& at) const { return base + kItemsAt + at.slot * kItemBytes; }
  SIDELONG_DEVICE SharedAddress work_at(const Items& at) const { return place_at(at) + sizeof(Place); }
  SIDELONG_DEVICE int owned_offset() const { return L::kOwnedAt + owned.slot * L::kOwnedBytes; }
  SIDELONG_DEVICE int stage_offset() const { return L::kStagesAt + stages.slot * L::kStageBytes; }
  SIDELONG_DEVICE int bias_offset() const { return L::kBiasAt + bias.slot * L::kBiasBytes; }
  SIDELONG_DEVICE int result_offset() const { return L::kResultsAt + results.slot * L::kResultBytes; }
};

template <class Record>
SIDELONG_DEVICE Record& record_at(SharedAddress at) {
  return *static_cast<Record*>(__cvta_shared_to_generic(at));
}

}  // namespace sidelong::pair::sm90
