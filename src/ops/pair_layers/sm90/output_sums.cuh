// The output stack's sums inside a tail's backward kernel, which holds both of their operands. The consumers take turns
// to stage those in one buffer, and a warpgroup that does nothing else multiplies them.
#pragma once

#include "ops/pair_layers/sm90/sums.cuh"

namespace sidelong::layers::sm90 {

// One thread's view. Each consumer has a slot of `turns`, and all those slots stand for the same buffer.
template <class T>
class OutputSums {
 public:
  static constexpr int kPanels = kSummedWidth / kPanel, kBytes = 2 * kPanels * kSlotBytes;

  SIDELONG_DEVICE OutputSums(const Slots& turns, cuda::SharedAddress buffer) : turns_(turns), buffer_(buffer) {}

  // By a consumer, once for each tile.
  SIDELONG_DEVICE void stage(const PanelWords (&grad)[kPanels], const PanelWords (&input)[kPanels]) {
    turns_.behind(1).next_lap().wait_until_empty();  // until the turn before this one is summed
#pragma unroll
    for (int p = 0; p < kPanels; ++p) {
      stage_panel(buffer_ + p * kSlotBytes, grad[p]);
      stage_panel(buffer_ + (kPanels + p) * kSlotBytes, input[p]);
    }
    hand_over(turns_.full());
    turns_ = turns_.next_lap();
  }

  // By the summing warpgroup. for_each_tile(visit) calls visit() for each that will be staged.
  template <class ForEachTile>
  SIDELONG_DEVICE void sum(const SumParts& parts, cuda::SharedAddress memory, const ForEachTile& for_each_tile) {
    const cuda::Operand start = cuda::Operand::at(memory), staged = start + (buffer_ - memory);
    SumsTile<T, kSummedWidth> tiles[kPanels];
    Totals<T> totals[kPanels];
    const auto issue = [&] {
#pragma unroll
      for (int p = 0; p < kPanels; ++p) {
        tiles[p].add(staged + p * kSlotBytes, staged + kPanels * kSlotBytes);
        totals[p].add(staged + p * kSlotBytes, start);
      }
    };
    for_each_tile([&] {
      turns_.wait_until_full();
      add_to_tiles(issue, tiles[0], tiles[1], totals[0], totals[1]);
      turns_.empty().arrive(cuda::is_elected());
      turns_.advance();
    });

    const auto channel = [](unsigned column) { return column / kUnit * kUnit + channel_at(column % kUnit); };
    write_part(parts, static_cast<int>(blockIdx.x), [&](const auto& put) {
#pragma unroll
      for (int p = 0; p < kPanels; ++p) {
        tiles[p].for_each([&](int row, int column, float2 x) { put(p * kPanel + channel(row), channel(column), x); });
        totals[p].for_each(
            [&](int row, int column, float2 x) { put(p * kPanel + channel(row), kSummedWidth + column, x); });
      }
    });
  }

 private:
  Slots turns_;
  cuda::SharedAddress buffer_;
};

}  // namespace sidelong::layers::sm90
