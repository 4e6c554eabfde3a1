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

template <int P, class T, class Engine>
SIDELONG_DEVICE void apply(const MultiplicationFront& step, const WarpTile<T>& tile, Engine& engine) {
  const Normed<T, P> x(step, tile);
  const float mask[] = {tile.factor(step.mask, 0), tile.factor(step.mask, 1)};
#pragma unroll 1
  for (int which = 0; which < 2; ++which) {
    if (!step.planes[which]) continue;
    const TilePlanes planes = tile.planes(step.planes[which]);
#pragma unroll 1
    for (int first = 0; first < P * kPanel; first += kUnit) {
      PanelSums sums;  // a unit of values, then their gates
      start_panel(sums, step.input_bias, value_rows<P>(which) + first, gate_rows<P>(which) + first);
      engine.multiply(sums, x.panels);
#pragma unroll
      for (int i = 0; i < kUnitFloats; ++i) sums[i] *= cuda::sigmoid(sums[kUnitFloats + i]) * mask[side_of(i)];
      std::uint32_t words[kUnitWords];
      round_units<T>(words, sums);
      planes.store(words, first);
    }
  }
}

// The output gates before their sigmoid, rounded. They come first, so that the normed z leaves the registers before y
// enters them.
template <class T, int P, class Engine>
SIDELONG_DEVICE void project_output_gates(PanelWords (&gates)[P], const Fused& step, const WarpTile<T>& tile,
                                          Engine& engine) {
  const Normed<T, P> x(step, tile);
#pragma unroll
  for (int p = 0; p < P; ++p) {
    PanelSums sums;
    start_panel(sums, step.input_bias, (kOutputGate * P + p) * kPanel);
    engine.multiply(sums, x.panels);
    round_units<T, 2>(gates[p], sums);
  }
}

template <int P, class T, class Engine>
SIDELONG_DEVICE void apply(const MultiplicationTail& step, const WarpTile<T>& tile, Engine& engine) {
  tile.planes(step.y).prefetch(P * kPanel);
  PanelWords gates[P];
  project_output_gates(gates, step, tile, engine);
  const Normed<T, P> y(tile.planes(step.y), step.how);
  const UpdateScale<T> scale(step, tile);
  const Output<T> output(step, tile, step.out);
#pragma unroll
  for (int p = 0; p < P; ++p) {
    PanelSums update;
    start_panel(update, step.output_bias, p * kPanel);
    engine.multiply(update, y.panels);
#pragma unroll
    for (int i = 0; i < 2 * kUnitFloats; ++i) update[i] *= cuda::sigmoid(widened<T>(gates[p], i));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scale.apply(update + half * kUnitFloats, p * kPanel + half * kUnit);
      output.write(update + half * kUnitFloats, p * kPanel + half * kUnit);
    }
  }
}

template <int P, class T, class Engine>
SIDELONG_DEVICE void apply(const MultiplicationTailBackward& step, const WarpTile<T>& tile, Engine& engine) {
  tile.planes(step.y).prefetch(P * kPanel);
  tile.rows(step.grad_out).prefetch(P * kPanel);
  PanelWords words[P];  // the gates, which give way to the gradient of the update before its gate
  project_output_gates(words, step, tile, engine);
  const Normed<T, P> y(tile.planes(step.y), step.how);
  y.store(tile, step.normed_y);

  const UpdateScale<T> scale(step, tile);
#pragma unroll
  for (int p = 0; p < P; ++p) {
    PanelSums update;
    start_panel(update, step.output_bias, p * kPanel);
    engine.multiply(update, y.panels);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first = p * kPanel + half * kUnit;
      std::uint32_t* own = words[p] + half * kUnitWords;
      float grad[kUnitFloats], grad_gate[kUnitFloats];
      tile.rows(step.grad_out).load(grad, first);
      scale.apply(grad, first);
#pragma unroll
      for (int i = 0; i < kUnitFloats; ++i) {
        const float open = cuda::sigmoid(widened<T>(own, i));
        grad[i] *= open;
        grad_gate[i] = grad[i] * update[half * kUnitFloats + i] * (1 - open);
      }
      round_units<T>(own, grad);
      tile.rows(step.grad_update).store_words(own, first);
      tile.rows(step.grad_output_gate).store(grad_gate, first);
    }
  }

  PanelWords grad_normed[P];
#pragma unroll
  for (int p = 0; p < P; ++p) {
    PanelSums sums = {};
    engine.multiply(sums, words);
    round_units<T, 2>(grad_normed[p], sums);
  }
  const TilePlanes grad_y = tile.planes(step.grad_y);
  y.pass_back(
      step.how, [&](int i) { return widened<T>(grad_normed[i / (2 * kUnitFloats)], i % (2 * kUnitFloats)); },
      [&](int unit, const float* result) {
        std::uint32_t rounded[kUnitWords];
        round_units<T>(rounded, result);
        grad_y.store(rounded, unit * kUnit);
      });
}

// The projections' gradients go to memory for the library's product of the weights' gradient. Each thread then reads
// its own back for the gradient of z, whose sums would not fit in the registers beside the projections.
template <int P, class T, class Engine>
SIDELONG_DEVICE void apply(const MultiplicationFrontBackward& step, const WarpTile<T>& tile, Engine& engine) {
  for (const Matrix& planes : step.grad_planes) tile.planes(planes).prefetch(P * kPanel);
  const Normed<T, P> x(step, tile);
  x.store(tile, step.normed);
  const float mask[] = {tile.factor(step.mask, 0), tile.factor(step.mask, 1)};
  const TileRows<T> grad_projected = tile.rows(step.grad_projected);
#pragma unroll 1
  for (int which = 0; which < 2; ++which) {
    const TilePlanes planes = tile.planes(step.grad_planes[which]);
#pragma unroll 1
    for (int first = 0; first < P * kPanel; first += kUnit) {
      const int value_row = value_rows<P>(which) + first, gate_row = gate_rows<P>(which) + first;
      std::uint32_t grad[kUnitWords];
      planes.fetch(grad, first);
      PanelSums sums;  // a unit of values, then their gates; and then the gradients of both
      start_panel(sums, step.input_bias, value_row, gate_row);
      engine.multiply(sums, x.panels);
      planes.arrange(grad);
#pragma unroll
      for (int i = 0; i < kUnitFloats; ++i) {
        const float open = cuda::sigmoid(sums[kUnitFloats + i]);
        const float grad_value = widened<T>(grad, i) * open * mask[side_of(i)];
        sums[kUnitFloats + i] = grad_value * sums[i] * (1 - open);
        sums[i] = grad_value;
      }
      grad_projected.store(sums, value_row);
      grad_projected.store(sums + kUnitFloats, gate_row);
    }
  }
  if (!step.grad_z) return;
  tile.rows(step.grad_output_gate).prefetch(P * kPanel);
  tile.rows(step.residual).prefetch(P * kPanel);
  PanelSums grad_x[P] = {};
  add_product(grad_x, tile, step.grad_projected, engine);
  add_product(grad_x, tile, step.grad_output_gate, engine);
  write_gradient_of_z(step, tile, x, grad_x);
}

}  // namespace sidelong::layers
