// The prologues and the epilogues that several fused kernels have. P is the width in panels.
//
// An Engine adds products with the next sheets of the stream to `sums`, and returns when those are ready:
//
//   multiply(sums, inputs[P])   P sheets: one panel of outputs, from all the panels of inputs
//   spread(sums[P], input)      P sheets: one panel of inputs' part of all the outputs
#pragma once

#include "ops/pair_layers/fused/tile.cuh"

namespace sidelong::layers {

// The sum of term(i) over the Count floats from First on, for one of the thread's two pairs. As a tree, it is exact for
// a constant pair, whose norm must come out as zero.
template <int Count, int First = 0, class Term>
SIDELONG_DEVICE float thread_sum(int side, const Term& term) {
  if constexpr (Count == 4) {
    return term(First + 2 * side) + term(First + 2 * side + 1);
  } else {
    return thread_sum<Count / 2, First>(side, term) + thread_sum<Count / 2, First + Count / 2>(side, term);
  }
}

template <int P, class Term>
SIDELONG_DEVICE float row_mean(int side, const Term& term) {
  return cuda::sum_across(thread_sum<2 * P * kUnitFloats>(side, term), kQuad) * (1.0F / (P * kPanel));
}

// The tile with zero mean and unit variance, rounded, as the left operand of products. It is zero at pads.
template <class T, int P>
struct Normed {
  static constexpr int kFloats = 2 * P * kUnitFloats;

  PanelWords panels[P];
  float inverse_deviation[2];

  SIDELONG_DEVICE Normed(const Fused& step, const WarpTile<T>& tile) {
    float x[kFloats];
    tile.rows(step.z).template load<2 * P>(x, 0);
    normalize(x, step.how);
  }

  SIDELONG_DEVICE Normed(const TilePlanes& planes, Normalization how) {
    std::uint32_t words[kFloats / 2];
#pragma unroll
    for (int unit = 0; unit < 2 * P; ++unit) planes.fetch(words + unit * kUnitWords, unit * kUnit);
#pragma unroll
    for (int unit = 0; unit < 2 * P; ++unit) planes.arrange(words + unit * kUnitWords);
    float x[kFloats];
#pragma unroll
    for (int i = 0; i < kFloats; ++i) x[i] = widened<T>(words, i);
    normalize(x, how);
  }

  SIDELONG_DEVICE float operator[](int i) const {
    return widened<T>(panels[i / (2 * kUnitFloats)], i % (2 * kUnitFloats));
  }

  // As [n | 1] of stack.h. The products take one octet from the 1 on.
  SIDELONG_DEVICE void store(const WarpTile<T>& tile, const Matrix& to) const {
    const TileRows<T> rows = tile.rows(to);
#pragma unroll
    for (int p = 0; p < P; ++p) rows.template store_words<2>(panels[p], p * kPanel);
    const std::uint32_t ones[kUnitWords] = {cuda::pack<T>(tile.is_real(0), 0), cuda::pack<T>(tile.is_real(1), 0)};
    if (first_own_channel() == 0) rows.store_words(ones, P * kPanel);
  }

  // Calls use(unit, its 16 floats) with the gradient of the norm's input, for grad(i), the gradient of its output.
  template <class Grad, class Use>
  SIDELONG_DEVICE void pass_back(Normalization how, const Grad& grad, const Use& use) const {
    float mean[2], along_normed[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      mean[side] = how.rms ? 0 : row_mean<P>(side, grad);
      along_normed[side] = row_mean<P>(side, [&](int i) { return grad(i) * (*this)[i]; });
    }
#pragma unroll
    for (int unit = 0; unit < 2 * P; ++unit) {
      float result[kUnitFloats];
#pragma unroll
      for (int i = 0; i < kUnitFloats; ++i) {
        const int at = unit * kUnitFloats + i, side = side_of(i);
        result[i] = (grad(at) - mean[side] - (*this)[at] * along_normed[side]) * inverse_deviation[side];
      }
      use(unit, result);
    }
  }

 private:
  SIDELONG_DEVICE void normalize(float (&x)[kFloats], Normalization how) {
    float mean[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) mean[side] = how.rms ? 0 : row_mean<P>(side, [&](int i) { return x[i]; });
#pragma unroll
    for (int i = 0; i < kFloats; ++i) x[i] -= mean[side_of(i)];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float variance = row_mean<P>(side, [&](int i) { return x[i] * x[i]; }) + how.eps;
      inverse_deviation[side] = variance <= 0 ? 0 : rsqrtf(variance);
    }
#pragma unroll
    for (int i = 0; i < kFloats; ++i) x[i] *= inverse_deviation[side_of(i)];
#pragma unroll
    for (int p = 0; p < P; ++p) round_units<T, 2>(panels[p], x + p * 2 * kUnitFloats);
  }
};

// What multiplies the update, and its gradient: the dropout, and the transition's mask.
template <class T>
class UpdateScale {
 public:
  SIDELONG_DEVICE UpdateScale(const Fused& step, const WarpTile<T>& tile, const PairTensor& mask = {})
      : by_channel_(tile.rows(step.dropout_scale)), has_channels_(step.dropout_scale.stride[3] != 0) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      by_pair_[side] = tile.factor(mask, side) * (has_channels_ ? 1 : tile.factor(step.dropout_scale, side));
    }
  }

  SIDELONG_DEVICE void apply(float* unit, int first) const {
#pragma unroll
    for (int i = 0; i < kUnitFloats; ++i) unit[i] *= by_pair_[side_of(i)];
    if (!has_channels_) return;
    float scale[kUnitFloats];
    by_channel_.load(scale, first);
#pragma unroll
    for (int i = 0; i < kUnitFloats; ++i) unit[i] *= scale[i];
  }

 private:
  TileRows<T> by_channel_;
  bool has_channels_;
  float by_pair_[2];
};

// Adds the residual to a unit, and writes that to `out`.
template <class T>
class Output {
 public:
  SIDELONG_DEVICE Output(const Fused& step, const WarpTile<T>& tile, const PairTensor& out)
      : residual_(tile.rows(step.residual)), out_(tile.rows(out)) {}

  SIDELONG_DEVICE void write(const float* unit, int first) const {
    float total[kUnitFloats];
    residual_.load(total, first);
#pragma unroll
    for (int i = 0; i < kUnitFloats; ++i) total[i] += unit[i];
    out_.store(total, first);
  }

 private:
  TileRows<T> residual_, out_;
};

template <int P>
SIDELONG_DEVICE void start_update(PanelSums (&update)[P], const Fused& step) {
#pragma unroll
  for (int p = 0; p < P; ++p) start_panel(update[p], step.output_bias, p * kPanel);
}

template <class T, int P>
SIDELONG_DEVICE void finish(const Fused& step, const WarpTile<T>& tile, PanelSums (&update)[P],
                            const PairTensor& mask = {}) {
  const UpdateScale<T> scale(step, tile, mask);
  const Output<T> output(step, tile, step.out);
#pragma unroll
  for (int unit = 0; unit < 2 * P; ++unit) {
    float* own = update[unit / 2] + unit % 2 * kUnitFloats;
    scale.apply(own, unit * kUnit);
    output.write(own, unit * kUnit);
  }
}

// The gradient of an update that has no gate, rounded. It also goes to `kept`.
template <class T, int P>
SIDELONG_DEVICE void read_update_gradient(PanelWords (&grad)[P], const Fused& step, const WarpTile<T>& tile,
                                          const Matrix& kept, const PairTensor& mask = {}) {
  const UpdateScale<T> scale(step, tile, mask);
  const TileRows<T> from = tile.rows(step.grad_out), to = tile.rows(kept);
#pragma unroll
  for (int p = 0; p < P; ++p) {
    PanelSums x;
    from.template load<2>(x, p * kPanel);
    scale.apply(x, p * kPanel), scale.apply(x + kUnitFloats, p * kPanel + kUnit);
    round_units<T, 2>(grad[p], x);
    to.template store_words<2>(grad[p], p * kPanel);
  }
}

// sums += the tile's rows of a matrix, times the next sheets. Each panel loads during the product of the one before.
template <class T, int P, class Engine>
SIDELONG_DEVICE void add_product(PanelSums (&sums)[P], const WarpTile<T>& tile, const Matrix& m, Engine& engine) {
  const TileRows<T> rows = tile.rows(m);
  const int channels = static_cast<int>(m.shape[1]);
  PanelWords next;
  rows.template load_words<2>(next, 0);
#pragma unroll 1
  for (int first = kPanel; first <= channels; first += kPanel) {
    PanelWords input;
#pragma unroll
    for (int i = 0; i < 2 * kUnitWords; ++i) input[i] = next[i];
    if (first < channels) rows.template load_words<2>(next, first);
    engine.spread(sums, input);
  }
}

// From the gradient of the normed z to that of z.
template <class T, int P>
SIDELONG_DEVICE void write_gradient_of_z(const Fused& step, const WarpTile<T>& tile, const Normed<T, P>& x,
                                         const PanelSums (&grad)[P]) {
  const Output<T> output(step, tile, step.grad_z);
  x.pass_back(
      step.how, [&](int i) { return grad[i / (2 * kUnitFloats)][i % (2 * kUnitFloats)]; },
      [&](int unit, const float* result) { output.write(result, unit * kUnit); });
}

}  // namespace sidelong::layers
