// The transition's two fused kernels, for one tile. They take the hidden channels a panel at a time. With gates, a
// panel is two products, each of which makes a unit of values and then their gates.
#pragma once

#include "ops/pair_layers/fused/stages.cuh"
#include "ops/pair_layers/fused/swiglu.cuh"

namespace sidelong::layers {

// The product whose values start at `first`.
template <bool Gated, class T, int P, class Engine>
SIDELONG_DEVICE void project_hidden(PanelSums& sums, const Fused& step, const Normed<T, P>& x, int first,
                                    Engine& engine) {
  start_panel(sums, engine.input_bias, first, first + (Gated ? step.hidden : kUnit));
  engine.multiply(sums, x.panels);
}

template <bool Gated, class T, int P, class Engine>
SIDELONG_DEVICE void activate(PanelWords& activated, const Fused& step, const Normed<T, P>& x, int first,
                              Engine& engine) {
  constexpr int kUnits = Gated ? 1 : 2;  // of values, in a product
#pragma unroll
  for (int unit = 0; unit < 2; unit += kUnits) {
    PanelSums sums;
    project_hidden<Gated>(sums, step, x, first + unit * kUnit, engine);
#pragma unroll
    for (int i = 0; i < kUnits * kUnitFloats; ++i) {
      if constexpr (Gated) {
        sums[i] = Swiglu(sums[i], sums[kUnitFloats + i]).activated();
      } else {
        sums[i] = sums[i] <= 0 ? 0 : sums[i];
      }
    }
    round_units<T, kUnits>(activated + unit * kUnitWords, sums);
    cuda::keep_order();  // there are no registers for two products at once
  }
  // ptxas keeps wgmma's operands out of the first 24 registers, and the others are all taken during the second product.
  // This copy lets the first unit wait in those 24.
#pragma unroll
  for (int i = 0; Gated && i < kUnitWords; ++i) activated[i] ^= step.zero;
}

template <bool Gated, class List>
constexpr void list_inputs(const TransitionForward<Gated>& step, List& list) {
  list.rows(step.z), list_finish(step, list);
}

template <int P, bool Gated, class T, class Engine>
SIDELONG_DEVICE void apply(const TransitionForward<Gated>& step, const WarpTile<T>& tile, Engine& engine) {
  Normed<T, P> x(step, tile, engine, {engine.input_bias, step.input_weight_at});
  if constexpr (!kFitsInRegisters<P>) engine.set_aside(x.panels);
  PanelSums update[P];
  start_update(update, engine);
#pragma unroll 1
  for (int first = 0; first < step.hidden; first += kPanel) {
    // Given a loop of two products of one shape, CUDA 13.0's ptxas puts both operands in the same registers, even if
    // the first is set only before the loop. So it is set again here. tests/test_machine_code.py looks for that fault.
    if constexpr (P == 1 && !Gated) copy_in_place(x.panels[0], step);
    PanelWords activated;
    activate<Gated>(activated, step, x, first, engine);
    engine.spread(update, activated);
  }
  const UpdateScale<T> scale(step, tile, step.mask);
#pragma unroll
  for (int p = 0; p < P; ++p) finish_panel(step, tile, scale, update[p], p * kPanel, engine);
}

// Replaces a product's values and gates by their gradients, and the gradient of its activations by their values.
template <bool Gated>
SIDELONG_DEVICE void activate_backward(PanelSums& sums, float* activated) {
#pragma unroll
  for (int i = 0; i < (Gated ? 1 : 2) * kUnitFloats; ++i) {
    const float value = sums[i], grad = activated[i];
    if constexpr (Gated) {
      const Swiglu swiglu(value, sums[kUnitFloats + i]);
      activated[i] = swiglu.activated();
      sums[i] = swiglu.grad_value(grad);
      sums[kUnitFloats + i] = swiglu.grad_gate(grad);
    } else {
      activated[i] = value <= 0 ? 0 : value;
      sums[i] = value <= 0 ? 0 : grad;
    }
  }
}

template <bool Gated, class List>
constexpr void list_inputs(const TransitionBackward<Gated>& step, List& list) {
  list.rows(step.z), list_update_gradient(step, list);
  if (step.grad_z) list.rows(step.residual);
}

// Adds to the gradient of the normed z. If it Stores, it also writes what WeightSums or ProjectBackward will read.
template <bool Stores, int P, bool Gated, class T, class Engine>
SIDELONG_DEVICE void pass_back_hidden(PanelSums (&grad_x)[P], const TransitionBackward<Gated>& step,
                                      const WarpTile<T>& tile, const Normed<T, P>& x,
                                      const PanelWords (&grad_update)[P], Engine& engine) {
  constexpr int kUnits = Gated ? 1 : 2;
  const TileRows<T> grad_projected = tile.rows(step.grad_projected), activated_rows = tile.rows(step.activated);
#pragma unroll 1
  for (int first = 0; first < step.hidden; first += kPanel) {
    PanelSums activated = {};  // at first their gradient
    Stores ? engine.multiply(activated, grad_update) : engine.start_multiply(activated, grad_update);
#pragma unroll
    for (int unit = 0; unit < 2; unit += kUnits) {
      const int row = first + unit * kUnit;
      PanelSums sums;
      project_hidden<Gated>(sums, step, x, row, engine);
      if (!Stores && unit == 0) engine.settle(activated);
      activate_backward<Gated>(sums, activated + unit * kUnitFloats);
      PanelWords words;
      round_units<T, 2>(words, sums);
      if constexpr (Stores) {
        activated_rows.template store<kUnits>(activated + unit * kUnitFloats, row);
        grad_projected.store_words(words, row);
        grad_projected.store_words(words + kUnitWords, row + (Gated ? step.hidden : kUnit));
      }
      if (Stores && !(kFitsInRegisters<P> && step.grad_z)) continue;
      engine.start_spread_back(grad_x, words);
      if (Stores || unit == 1) engine.settle(grad_x);
    }
  }
}

template <int P, bool Gated, class T, class Engine>
SIDELONG_DEVICE void apply(const TransitionBackward<Gated>& step, const WarpTile<T>& tile, Engine& engine) {
  const UpdateScale<T> scale(step, tile, step.mask);
  Normed<T, P> x(step, tile, engine);
  x.store(tile, step.normed);
  PanelWords grad_update[P];
  read_update_gradient(grad_update, step, tile, scale, step.grad_update, engine);
  PanelSums grad_x[P] = {};
  if (Gated && Engine::kChains && !step.grad_projected && !step.activated) {  // as before SwigluSums
    pass_back_hidden<false>(grad_x, step, tile, x, grad_update, engine);
  } else {
    pass_back_hidden<true>(grad_x, step, tile, x, grad_update, engine);
  }
  if (kFitsInRegisters<P> && step.grad_z) write_gradient_of_z(step, tile, x, grad_x, engine);
}

}  // namespace sidelong::layers
