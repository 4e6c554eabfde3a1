// How a block divides its registers and its shared memory. That holds a header of barriers and records, then four
// rings:
//
//   owned slot:   for each row, [tensors][groups] tiles, then [groups] tiles of addends (backward only)
//   result slot:  one row's [results][groups] tiles, then each query's row maximum and sum (forward only)
//   stage:        [2 streamed tensors][rows] tiles, then [rows] tiles of addends
//   bias slot:    one tile of the bias; the groups take the slots in turn
//
// A wide bias is a float32 one.
#pragma once

#include "core/hardware.h"
#include "ops/pair_attention/sm90/config.h"

namespace sidelong::pair::sm90 {

template <Kernel S, int Dim, bool WideBias>
struct Layout {
  static constexpr Kernel kKernel = S;
  static constexpr int kDim = Dim;
  static constexpr bool kWideBias = WideBias;
  static constexpr int kGroups = block_shape(S, Dim).groups;
  static constexpr int kRows = block_shape(S, Dim).rows;
  static constexpr int kThreads = (kGroups + 1) * cuda::kGroupThreads;
  // The scheduler warp of the dQ kernel, which may find delta, falls behind if it spills.
  static constexpr int kProducerRegisters = kGroups == 3 ? 32 : S == Kernel::kDq ? 56 : 40;
  static constexpr int kConsumerRegisters = kGroups == 3 ? 160 : S == Kernel::kDq ? 224 : 232;
  static constexpr bool kBackward = S != Kernel::kForward;
  static constexpr int kResults = S == Kernel::kDkv ? 2 : 1;

  static constexpr int kAlignment = 1024;  // of a tile, for its swizzle
  static constexpr int kTileBytes = cuda::kTileTokens * Dim * 2;
  static constexpr int kOwnedTensors = kBackward ? 2 : 1;
  static constexpr int kOwnedTensorBytes = kGroups * kTileBytes;
  static constexpr int kOwnedAddendsAt = kOwnedTensors * kOwnedTensorBytes;
  static constexpr int kOwnedRowBytes = kOwnedAddendsAt + (kBackward ? kGroups * kAddendsTileBytes : 0);
  static constexpr int kOwnedBytes = kRows * kOwnedRowBytes;
  static constexpr int kSumsAt = kResults * kOwnedTensorBytes;
  static constexpr int kResultBytes = kSumsAt + (kBackward ? 0 : 2 * kAlignment);
  static constexpr int kStreamedTensorBytes = kRows * kTileBytes;
  static constexpr int kStreamedAddendsAt = 2 * kStreamedTensorBytes;
  static constexpr int kStageBytes = kStreamedAddendsAt + kRows * kAddendsTileBytes;
  static constexpr int kBiasTileBytes = kTileScores * (WideBias ? 4 : 2);

  // Each ring gets the fewest slots that work, and what is left goes first where it helps most. An owned row is given
  // back after its last step, so with three rows or more the next work tile's has time to come without a second slot.
  static constexpr int kFewestResults = kBackward ? 1 : kRows;
  static constexpr int kRoom = kHopperSharedBytes - kAlignment - kOwnedBytes - kFewestResults * kResultBytes -
                               3 * kStageBytes - kGroups * kBiasTileBytes;
  // A work tile with tiles of two sets takes two stages at a time, and the next two need a few steps to come.
  static constexpr bool kStraddles = !kBackward && kRows >= 3 && kRoom >= kStageBytes + kBiasTileBytes;
  // With four rows, a second result slot comes before more bias slots. A tile of the bias then has time to come,
  // whereas a row's results would wait for the previous row's to leave.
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
  // No tile of addends may come last: memcheck takes one, which is read twice, for twice its size.
  static constexpr int kBiasAt = kHopperSharedBytes - kBiasSlots * kBiasTileBytes;
  static constexpr int kStages = (kBiasAt - kStagesAt) / kStageBytes >= 4 ? 4 : 3;

  static_assert(kRoom >= 0 && (!kStraddles || kStages == 4));
};

// Calls call.operator()<L>() with the Layout for these values.
template <class Call>
void with_layout(Kernel kernel, int dim, bool wide_bias, const Call& call) {
  with_padded_dim<kMaxDim>(dim, [&]<int Dim>() {
    const auto of = [&]<Kernel K>() {
      wide_bias ? call.template operator()<Layout<K, Dim, true>>() : call.template operator()<Layout<K, Dim, false>>();
    };
    if (kernel == Kernel::kForward) of.template operator()<Kernel::kForward>();
    if (kernel == Kernel::kDq) of.template operator()<Kernel::kDq>();
    if (kernel == Kernel::kDkv) of.template operator()<Kernel::kDkv>();
  });
}

}  // namespace sidelong::pair::sm90
