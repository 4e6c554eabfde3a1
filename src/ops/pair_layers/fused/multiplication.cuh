// The multiplication's four fused kernels, for one tile. Its hidden width equals its width.
#pragma once

#include "ops/pair_layers/fused/stages.cuh"

namespace sidelong::layers {

// Of a or b, as 0 or 1: the first of its values' and its gates' rows in the stack.
template <int P>
SIDELONG_DEVICE int value_rows(int which) {
  return (which == 0 ? kA : kB) * P * kPanel;
}

template <int P>
SIDELONG_DEVICE int gate_rows(int which) {
  return (which == 0 ? kAGate : kBGate) * P * kPanel;
}

template <class List>
constexpr void list_inputs(const MultiplicationFront& step, List& list) {
  list.rows(step.z);
}

template <int P, class T, class Engine>
SIDELONG_DEVICE void apply(const MultiplicationFront& step, const WarpTile<T>& tile, Engine& engine) {
  const Factors factors(tile, step.mask);
  const Normed<T, P> x(step, tile, engine, {engine.input_bias, step.input_weight_at});
  const float2 mask = factors.values();
  const std::uint32_t masks[2] = {cuda::pack<T>(mask.x, mask.x), cuda::pack<T>(mask.y, mask.y)};
  constexpr int kUnits = 2 * P;  // of a, and then as many of b. A product makes a unit of values, then their gates
  const TilePlanes a = tile.planes(step.planes[0]), b = tile.planes(step.planes[1]);
  const auto start = [&](PanelSums& sums, unsigned unit) {
    const int which = unit / kUnits, first = unit % kUnits * kUnit;
    start_panel(sums, engine.input_bias, value_rows<P>(which) + first, gate_rows<P>(which) + first);
  };
  const auto store = [&](PanelSums& sums, unsigned unit) {
    float gated[kUnitFloats];
#pragma unroll
    for (int i = 0; i < kUnitFloats; ++i) gated[i] = sums[i] * cuda::sigmoid(sums[kUnitFloats + i]);
    std::uint32_t words[kUnitWords];
    round_units<T>(words, gated);
#pragma unroll
    for (int i = 0; i < kUnitWords; ++i) words[i] = multiply_halves<T>(words[i], masks[side_of(2 * i)]);
    TilePlanes(unit < kUnits ? a : b).store(words, unit % kUnits * kUnit);
  };
  overlap_products(step.planes[0] ? 0 : kUnits, step.planes[1] ? 2 * kUnits : kUnits, x.panels, engine, start, store);
}

// The output gates before their sigmoid, rounded. They come first, so that the normed z leaves the registers before y
// enters them.
template <class T, int P, class Engine>
SIDELONG_DEVICE void project_output_gates(PanelWords (&gates)[P], const Fused& step, const WarpTile<T>& tile,
                                          Engine& engine, LateWeight weight = {}) {
  const Normed<T, P> x(step, tile, engine, weight);
#pragma unroll
  for (int p = 0; p < P; ++p) {
    PanelSums sums;
    start_panel(sums, engine.input_bias, (kOutputGate * P + p) * kPanel);
    engine.multiply(sums, x.panels);
    round_units<T, 2>(gates[p], sums);
  }
}

template <class List>
constexpr void list_inputs(const MultiplicationTail& step, List& list) {
  list.rows(step.z), list.planes(step.y), list_finish(step, list);
}

template <int P, class T, class Engine>
SIDELONG_DEVICE void apply(const MultiplicationTail& step, const WarpTile<T>& tile, Engine& engine) {
  const UpdateScale<T> scale(step, tile);
  PanelWords gates[P];
  project_output_gates(gates, step, tile, engine, {engine.input_bias, step.input_weight_at});
  const Normed<T, P> y(tile.planes(step.y), step.how, engine, {engine.output_bias, step.output_weight_at});
#pragma unroll
  for (int p = 0; p < P; ++p) {
    PanelSums update;
    start_panel(update, engine.output_bias, p * kPanel);
    engine.multiply(update, y.panels);
#pragma unroll
    for (int i = 0; i < 2 * kUnitFloats; ++i) update[i] *= cuda::sigmoid(widened<T>(gates[p], i));
    finish_panel(step, tile, scale, update, p * kPanel, engine);
  }
}

template <class List>
constexpr void list_inputs(const MultiplicationTailBackward& step, List& list) {
  list.rows(step.z), list.planes(step.y), list_update_gradient(step, list);
}

template <int P, class T, class Engine>
SIDELONG_DEVICE void apply(const MultiplicationTailBackward& step, const WarpTile<T>& tile, Engine& engine) {
  const UpdateScale<T> scale(step, tile);
  PanelWords words[P];  // the gates, which give way to the gradient of the update before its gate
  project_output_gates(words, step, tile, engine);
  Normed<T, P> y(tile.planes(step.y), step.how, engine);
  if constexpr (!Engine::kSumsOutput) y.store(tile, step.normed_y);
  if constexpr (Engine::kSumsOutput) copy_in_place(y.panels[P - 1], step), cuda::keep_order();  // or it is rounded late
#pragma unroll
  for (int p = 0; p < P; ++p) {
    PanelSums grad;
    read_update_gradient(grad, step, tile, scale, p * kPanel, engine);
    PanelSums update;  // which gives way to the gate's gradient
    start_panel(update, engine.output_bias, p * kPanel);
    engine.multiply(update, y.panels);
#pragma unroll
    for (int i = 0; i < 2 * kUnitFloats; ++i) {
      const float open = cuda::sigmoid(widened<T>(words[p], i));
      grad[i] *= open;
      update[i] *= fmaf(-open, grad[i], grad[i]);
    }
    round_units<T, 2>(words[p], grad);
    if constexpr (!Engine::kSumsOutput) tile.rows(step.grad_update).template store_words<2>(words[p], p * kPanel);
    tile.rows(step.grad_output_gate).template store<2>(update, p * kPanel);
    cuda::keep_order();  // here and below, there are no registers for two panels at once
  }

  if constexpr (Engine::kSumsOutput) engine.add_to_output_sums(words, y.panels);

  PanelWords grad_normed[P];
#pragma unroll
  for (int p = 0; p < P; ++p) {
    PanelSums sums = {};
    engine.multiply(sums, words);
    round_units<T, 2>(grad_normed[p], sums);
    cuda::keep_order();
  }
  const TilePlanes grad_y = tile.planes(step.grad_y);
  y.pass_back(step, grad_normed, [&](int p, const PanelSums& result) {
    PanelWords rounded;
    round_units<T, 2>(rounded, result);
    grad_y.store(rounded, p * kPanel), grad_y.store(rounded + kUnitWords, p * kPanel + kUnit);
  });
}

template <class List>
constexpr void list_inputs(const MultiplicationFrontBackward& step, List& list) {
  list.rows(step.z), list.planes(step.grad_planes[0]), list.planes(step.grad_planes[1]);
  if (step.grad_z) list.rows(step.grad_output_gate), list.rows(step.residual);
}

template <int P, class T, class Engine>
SIDELONG_DEVICE void apply(const MultiplicationFrontBackward& step, const WarpTile<T>& tile, Engine& engine) {
  const bool passes_back = kFitsInRegisters<P> && step.grad_z;
  const Factors factors(tile, step.mask);
  Normed<T, P> x(step, tile, engine);
  x.store(tile, step.normed);
  const float2 mask = factors.values();
  tile.store(mask, step.gathered_mask);
  const TileRows<T> grad_projected = tile.rows(step.grad_projected);
  PanelSums grad_x[P] = {};
#pragma unroll 1
  for (int panel = 0; panel < 2 * P; ++panel) {
    const int which = panel / P, first = panel % P * kPanel;
    PanelWords grad;
    engine.read(grad, tile.planes(step.grad_planes[which]), first);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int value_row = value_rows<P>(which) + first + half * kUnit;
      const int gate_row = gate_rows<P>(which) + first + half * kUnit;
      PanelSums sums;  // a unit of values, then their gates; and then the gradients of both
      start_panel(sums, engine.input_bias, value_row, gate_row);
      engine.multiply(sums, x.panels);
#pragma unroll
      for (int i = 0; i < kUnitFloats; ++i) {
        const float open = cuda::sigmoid(sums[kUnitFloats + i]);
        const float grad_value = widened<T>(grad + half * kUnitWords, i) * open * side_for(mask, i);
        sums[kUnitFloats + i] = fmaf(-open, grad_value, grad_value) * sums[i];
        sums[i] = grad_value;
      }
      PanelWords words;
      round_units<T, 2>(words, sums);
      grad_projected.store_words(words, value_row);
      grad_projected.store_words(words + kUnitWords, gate_row);
      if constexpr (kFitsInRegisters<P>) engine.start_spread_back(grad_x, words);
    }
    if constexpr (kFitsInRegisters<P>) engine.settle(grad_x);
  }
  if (!passes_back) return;
  add_product(grad_x, tile, step.grad_output_gate, engine);
  write_gradient_of_z(step, tile, x, grad_x, engine);
}

}  // namespace sidelong::layers
