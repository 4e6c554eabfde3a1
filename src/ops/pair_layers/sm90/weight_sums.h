// The product behind the weights' gradients on Hopper: [G | s] of stack.h, from a strip's gradients and inputs.
//
// It is bound by memory, and its result is small. So every multiprocessor takes a share of the pairs, and adds into its
// own part of the stack's sums. A block makes a few panels of the stack's rows by two panels of its columns.
#pragma once

#include "cuda/device.h"
#include "ops/pair_layers/fused/steps.h"

namespace sidelong::layers {

// The panels of a stack's rows whose sums some gradient needs, and how the blocks share them.
struct SumsShape {
  static constexpr int kMostRowPanels = 5, kColumns = 2 * kPanel;  // of a block

  std::uint8_t panels[4 * kMostFusedHidden / kPanel + 1] = {};
  int panel_count = 0;
  int row_groups = 0, column_groups = 0;

  explicit SumsShape(const Stack& stack) {
    for (int row = 0; row < stack.rows; row += kPanel) {
      if (stack.needs_sums(stack.projection_at(row))) panels[panel_count++] = static_cast<std::uint8_t>(row / kPanel);
    }
    row_groups = ceil_div(panel_count, kMostRowPanels);
    column_groups = static_cast<int>(ceil_div(stack.width, kColumns));
  }

  // A part of fewer pairs than this would cost more to write and add up than to make.
  int parts(std::int64_t pairs, int multiprocessors) const {
    constexpr int kFewestPairs = 8 * kTilePairs;
    const int most = std::max(1, multiprocessors / (row_groups * column_groups));
    return static_cast<int>(std::clamp<std::int64_t>(pairs / kFewestPairs, 1, most));
  }
};

struct WeightSums {
  static constexpr std::string_view kName = "weight_sums";
  SumsShape shape;
  Matrix grads[2];  // of the stack's rows in order; the second may be absent
  Matrix input;
  Matrix sums;  // the first of the parts
  int parts;
  bool is_first;  // the sums are still unwritten
};

void launch(const WeightSums& step, const cuda::Queue& queue);

}  // namespace sidelong::layers
