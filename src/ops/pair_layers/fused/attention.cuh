// The four fused kernels round the attention core, for one tile. The two fronts serve the pair bias too.
#pragma once

#include "ops/pair_layers/fused/stages.cuh"

namespace sidelong::layers {

// The stack's rows for q, k, v and the gate, which come before the pair bias's. The pair bias layer has none.
SIDELONG_DEVICE int token_rows(const Fused& step) { return 4 * step.hidden; }

// Calls visit(index among a unit's floats, offset in the tensor) for the thread's heads of its real pairs.
template <class T, class Visit>
SIDELONG_DEVICE void for_each_head(const WarpTile<T>& tile, const PairTensor& bias, const Visit& visit) {
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const std::int64_t start = tile.offset(bias, side) + first_own_channel() * bias.stride[3];
    const int heads = tile.is_real(side) ? static_cast<int>(bias.shape[3]) - first_own_channel() : 0;
#pragma unroll
    for (int c = 0; c < kOctet; ++c) {
      if (c < heads) visit(index_of(side, c), start + c * bias.stride[3]);
    }
  }
}

template <int P, class T, class Engine>
SIDELONG_DEVICE void apply(const AttentionFront& step, const WarpTile<T>& tile, Engine& engine) {
  const Normed<T, P> x(step, tile);
  const TileRows<T> projected = tile.rows(step.projected);
  const int bias_row = token_rows(step);
#pragma unroll 1
  for (int first = step.projected ? 0 : bias_row; first < bias_row + (step.bias ? kPanel : 0); first += kPanel) {
    PanelSums sums;
    start_panel(sums, step.input_bias, first);
    engine.multiply(sums, x.panels);
    if (first < bias_row) {
      projected.store(sums, first), projected.store(sums + kUnitFloats, first + kUnit);
    } else {
      for_each_head(tile, step.bias, [&](int i, std::int64_t at) { cuda::store(step.bias, at, sums[i]); });
    }
  }
}

template <int P, class T, class Engine>
SIDELONG_DEVICE void apply(const AttentionTail& step, const WarpTile<T>& tile, Engine& engine) {
  tile.rows(step.residual).prefetch(P * kPanel);
  PanelSums update[P];
  start_update(update, step);
  add_product(update, tile, step.attended, engine);
  finish(step, tile, update);
}

template <int P, class T, class Engine>
SIDELONG_DEVICE void apply(const AttentionTailBackward& step, const WarpTile<T>& tile, Engine& engine) {
  PanelWords grad[P];
  read_update_gradient(grad, step, tile, step.grad_update);
  const TileRows<T> grad_attended = tile.rows(step.grad_attended);
#pragma unroll 1
  for (int first = 0; first < step.hidden; first += kPanel) {
    PanelSums sums = {};
    engine.multiply(sums, grad);
    grad_attended.store(sums, first), grad_attended.store(sums + kUnitFloats, first + kUnit);
  }
}

template <int P, class T, class Engine>
SIDELONG_DEVICE void apply(const AttentionFrontBackward& step, const WarpTile<T>& tile, Engine& engine) {
  if (step.grad_z) tile.rows(step.grad_projected).prefetch(token_rows(step));
  const Normed<T, P> x(step, tile);
  x.store(tile, step.normed);
  PanelSums grad_x[P] = {};
  if (step.grad_z) tile.rows(step.residual).prefetch(P * kPanel);
  if (step.grad_z && step.grad_projected) add_product(grad_x, tile, step.grad_projected, engine);

  float by_head[kUnitFloats] = {};
  for_each_head(tile, step.grad_bias, [&](int i, std::int64_t at) { by_head[i] = cuda::load(step.grad_bias, at); });
  PanelWords grad_bias = {};
  round_units<T>(grad_bias, by_head);
  if (first_own_channel() < step.grad_bias.shape[3]) tile.rows(step.gathered_grad_bias).store_words(grad_bias, 0);
  if (!step.grad_z) return;
  engine.spread(grad_x, grad_bias);
  write_gradient_of_z(step, tile, x, grad_x);
}

}  // namespace sidelong::layers
