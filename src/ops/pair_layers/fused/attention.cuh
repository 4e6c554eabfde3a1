// Attention's front, which serves the pair bias too, and the backward pass of its tail, for one tile. Its other two
// kernels are in projection.cuh.
#pragma once

#include "ops/pair_layers/fused/stages.cuh"

namespace sidelong::layers {

template <class List>
constexpr void list_inputs(const AttentionFront& step, List& list) {
  list.rows(step.z);
}

template <int P, class T, class Engine>
SIDELONG_DEVICE void apply(const AttentionFront& step, const WarpTile<T>& tile, Engine& engine) {
  const Normed<T, P> x(step, tile, engine);
  const TileRows<T> projected = tile.rows(step.projected);
  const int bias_row = 4 * step.hidden;  // after q, k, v and the gate. The pair bias layer has none of those
#pragma unroll 1
  for (int first = step.projected ? 0 : bias_row; first < bias_row + (step.bias ? kPanel : 0); first += kPanel) {
    PanelSums sums;
    start_panel(sums, engine.input_bias, first);
    engine.multiply(sums, x.panels);
    if (first < bias_row) {
      projected.template store<2>(sums, first);
    } else {
      for_each_head(tile, step.bias, [&](int i, std::int64_t at, bool exists) {
        if (exists) cuda::store(step.bias, at, sums[i]);
      });
    }
  }
}

template <class List>
constexpr void list_inputs(const AttentionTailBackward& step, List& list) {
  list_update_gradient(step, list);
}

template <int P, class T, class Engine>
SIDELONG_DEVICE void apply(const AttentionTailBackward& step, const WarpTile<T>& tile, Engine& engine) {
  PanelWords grad[P];
  read_update_gradient(grad, step, tile, UpdateScale<T>(step, tile), step.grad_update, engine);
  const TileRows<T> grad_attended = tile.rows(step.grad_attended);
#pragma unroll 1
  for (int first = 0; first < step.hidden; first += kPanel) {
    PanelSums sums = {};
    engine.multiply(sums, grad);
    grad_attended.template store<2>(sums, first);
  }
}

}  // namespace sidelong::layers
