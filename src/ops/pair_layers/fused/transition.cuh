// The transition's two fused kernels, for one tile. They take the hidden channels a panel at a time.
#pragma once

#include "ops/pair_layers/fused/stages.cuh"

namespace sidelong::layers {

// Calls use(half, values, gates) for the two units of the hidden panel from `first`. If not Gated, `gates` is unused.
template <bool Gated, class T, int P, class Engine, class Use>
SIDELONG_DEVICE void project_hidden(const Fused& step, const Normed<T, P>& x, int first, Engine& engine,
                                    const Use& use) {
  PanelSums sums;
  if constexpr (Gated) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      start_panel(sums, step.input_bias, first + half * kUnit, step.hidden + first + half * kUnit);
      engine.multiply(sums, x.panels);
      use(half, sums, sums + kUnitFloats);
    }
  } else {
    start_panel(sums, step.input_bias, first);
    engine.multiply(sums, x.panels);
    use(0, sums, nullptr), use(1, sums + kUnitFloats, nullptr);
  }
}

template <bool Gated, class T, int P, class Engine>
SIDELONG_DEVICE void activate(PanelWords& activated, const Fused& step, const Normed<T, P>& x, int first,
                              Engine& engine) {
  project_hidden<Gated>(step, x, first, engine, [&](int half, float* values, const float* gates) {
#pragma unroll
    for (int i = 0; i < kUnitFloats; ++i) {
      if constexpr (Gated) {
        values[i] *= gates[i] * cuda::sigmoid(gates[i]);
      } else {
        values[i] = values[i] <= 0 ? 0 : values[i];
      }
    }
    round_units<T>(activated + half * kUnitWords, values);
  });
}

// The hidden channels stay in the registers if there is room. Otherwise each thread writes its own out, and reads them
// back once it is done with the normed z.
template <int P, bool Gated, class T, class Engine>
SIDELONG_DEVICE void apply(const TransitionForward<Gated>& step, const WarpTile<T>& tile, Engine& engine) {
  constexpr bool kInRegisters = P * kPanel <= kWidestInRegisters;
  const Normed<T, P> x(step, tile);
  PanelSums update[P];
  if constexpr (kInRegisters) start_update(update, step);
#pragma unroll 1
  for (int first = 0; first < step.hidden; first += kPanel) {
    PanelWords activated;
    activate<Gated>(activated, step, x, first, engine);
    if constexpr (kInRegisters) {
      engine.spread(update, activated);
    } else {
      tile.rows(step.activated).template store_words<2>(activated, first);
    }
  }
  if constexpr (!kInRegisters) {
    start_update(update, step);
    add_product(update, tile, step.activated, engine);
  }
  finish(step, tile, update, step.mask);
}

// Like the multiplication's front, it writes the projections' gradients out, and reads them back for that of z.
template <int P, bool Gated, class T, class Engine>
SIDELONG_DEVICE void apply(const TransitionBackward<Gated>& step, const WarpTile<T>& tile, Engine& engine) {
  tile.rows(step.grad_out).prefetch(P * kPanel);
  const Normed<T, P> x(step, tile);
  x.store(tile, step.normed);
  PanelWords grad_update[P];
  read_update_gradient(grad_update, step, tile, step.grad_update, step.mask);
  const TileRows<T> grad_projected = tile.rows(step.grad_projected), activated = tile.rows(step.activated);
#pragma unroll 1
  for (int first = 0; first < step.hidden; first += kPanel) {
    PanelSums sums = {};
    engine.multiply(sums, grad_update);
    PanelWords grad_activated;
    round_units<T, 2>(grad_activated, sums);
    project_hidden<Gated>(step, x, first, engine, [&](int half, float* values, float* gates) {
      float result[kUnitFloats];
#pragma unroll
      for (int i = 0; i < kUnitFloats; ++i) {  // the gradients replace the values and the gates
        const float value = values[i], grad = widened<T>(grad_activated + half * kUnitWords, i);
        if constexpr (!Gated) {
          result[i] = value <= 0 ? 0 : value;
          values[i] = value <= 0 ? 0 : grad;
        } else {
          const float open = cuda::sigmoid(gates[i]), silu = gates[i] * open;
          result[i] = value * silu;
          values[i] = grad * silu;
          gates[i] = grad * value * (open + silu * (1 - open));
        }
      }
      activated.store(result, first + half * kUnit);
      grad_projected.store(values, first + half * kUnit);
      if constexpr (Gated) grad_projected.store(gates, step.hidden + first + half * kUnit);
    });
  }
  if (!step.grad_z) return;
  PanelSums grad_x[P] = {};
  add_product(grad_x, tile, step.grad_projected, engine);
  write_gradient_of_z(step, tile, x, grad_x);
}

}  // namespace sidelong::layers
