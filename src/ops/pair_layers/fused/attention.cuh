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
  const int bias_panel = 4 * step.hidden / kPanel;  // after q, k, v and the gate. The pair bias layer has none of those
  const auto start = [&](PanelSums& sums, int panel) { start_panel(sums, engine.input_bias, panel * kPanel); };
  const auto store = [&](const PanelSums& sums, int panel) { projected.template store<2>(sums, panel * kPanel); };
  if (step.projected) overlap_products(0, bias_panel, x.panels, engine, start, store);
  if (!step.bias) return;
  PanelSums sums;
  start(sums, bias_panel);
  engine.multiply(sums, x.panels);
  for_each_head(tile, step.bias, [&](int i, std::int64_t at, bool exists) {
    if (exists) cuda::store(step.bias, at, sums[i]);
  });
}

template <class List>
constexpr void list_inputs(const AttentionTailBackward& step, List& list) {
  list_update_gradient(step, list);
  for (int first = 0; step.gate && first < step.hidden; first += kPanel) {
    list.panel(step.attended, first), list.panel(step.gate, first);
  }
}

// Takes the gradient of two heads' results back through their gates, and writes the gates' gradient and the heads'
// deltas. It reads `attended`.
template <class T, class Engine>
SIDELONG_DEVICE void pass_through_gate(PanelSums& grad, PanelWords& attended, const AttentionTailBackward& step,
                                       const WarpTile<T>& tile, int first, Engine& engine) {
  PanelWords gates;
  engine.read(attended, tile.rows(step.attended), first);
  engine.read(gates, tile.rows(step.gate), first);
  const int own_unit = cuda::lane() / 2 % 2, own_side = cuda::lane() % 2;  // whose delta this thread writes
  float own_delta = 0;
#pragma unroll
  for (int unit = 0; unit < 2; ++unit) {
    float grad_gate[kUnitFloats], deltas[2] = {};
#pragma unroll
    for (int i = 0; i < kUnitFloats; ++i) {
      const int at = unit * kUnitFloats + i;
      const float open = cuda::sigmoid(widened<T>(gates, at)), product = grad[at] * widened<T>(attended, at);
      deltas[side_of(i)] += product;
      grad_gate[i] = fmaf(-open, product, product);
      grad[at] *= open;
    }
    tile.rows(step.grad_gate).store(grad_gate, first + unit * kUnit);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float delta = cuda::sum_across(deltas[side], kQuad);
      own_delta = unit == own_unit && side == own_side ? delta : own_delta;
    }
  }
  const PairTensor& to = step.delta;
  const std::int64_t at = tile.offset(to, own_side) + (first / kUnit + own_unit) * to.stride[3];
  if (tile.is_real(own_side)) static_cast<float*>(to.data)[at] = own_delta;
}

template <int P, class T, class Engine>
SIDELONG_DEVICE void apply(const AttentionTailBackward& step, const WarpTile<T>& tile, Engine& engine) {
  PanelWords grad[P];
  read_update_gradient(grad, step, tile, UpdateScale<T>(step, tile), step.grad_update, engine);
  const auto pass_back = [&](PanelWords& attended, int first) {
    PanelSums sums = {};
    engine.multiply(sums, grad);
    if (Engine::kSumsOutput || step.gate) pass_through_gate(sums, attended, step, tile, first, engine);
    tile.rows(step.grad_attended).template store<2>(sums, first);
    cuda::keep_order();  // there are no registers for two panels at once
  };
  PanelWords attended[Engine::kSumsOutput ? P : 1];
  if constexpr (Engine::kSumsOutput) {
#pragma unroll
    for (int p = 0; p < P; ++p) pass_back(attended[p], p * kPanel);
    engine.add_to_output_sums(grad, attended);
  } else {
#pragma unroll 1
    for (int first = 0; first < step.hidden; first += kPanel) pass_back(attended[0], first);
  }
}

}  // namespace sidelong::layers
