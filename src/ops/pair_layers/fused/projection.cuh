// Attention's tail, and the backward pass of a front that several layers have, for one tile. Each sums over the
// channels of matrices in memory.
#pragma once

#include "ops/pair_layers/fused/stages.cuh"

namespace sidelong::layers {

template <class List>
constexpr void list_inputs(const ProjectOutput& step, List& list) {
  list.rows(step.input), list_finish(step, list);
}

template <int P, class T, class Engine>
SIDELONG_DEVICE void apply(const ProjectOutput& step, const WarpTile<T>& tile, Engine& engine) {
  const UpdateScale<T> scale(step, tile);
  PanelSums update[P];
  start_update(update, engine);
  add_product(update, tile, step.input, engine);
#pragma unroll
  for (int p = 0; p < P; ++p) finish_panel(step, tile, scale, update[p], p * kPanel, engine);
}

template <class List>
constexpr void list_inputs(const ProjectBackward& step, List& list) {
  list.rows(step.z);
  if (step.grad_z) list.rows(step.grads[0]), list.rows(step.grads[1]), list.rows(step.residual);
}

template <int P, class T, class Engine>
SIDELONG_DEVICE void apply(const ProjectBackward& step, const WarpTile<T>& tile, Engine& engine) {
  Element by_head[kUnitFloats] = {};
  for_each_head(tile, step.grad_bias,
                [&](int i, std::int64_t at, bool exists) { by_head[i] = {step.grad_bias, at, exists}; });
  Normed<T, P> x(step, tile, engine);
  x.store(tile, step.normed);
  float values[kUnitFloats] = {};
  for_each_head(tile, step.grad_bias,
                [&](int i, std::int64_t, bool) { values[i] = by_head[i].value(step.grad_bias.type); });
  PanelWords grad_bias = {};
  round_units<T>(grad_bias, values);
  if (first_own_channel() < step.grad_bias.shape[3]) tile.rows(step.gathered_grad_bias).store_words(grad_bias, 0);
  if (!step.grad_z) return;

  PanelSums grad_x[P] = {};
#pragma unroll 1
  for (const Matrix& grad : step.grads) add_product(grad_x, tile, grad, engine);
  if (step.grad_bias) engine.spread(grad_x, grad_bias);
  write_gradient_of_z(step, tile, x, grad_x, engine);
}

}  // namespace sidelong::layers
