// The prologues and the epilogues that several fused kernels have. P is the width in panels.
//
// A family's Engine adds products with the next P sheets of the stream to `sums`, and returns when those are ready:
//
//   multiply(sums, inputs[P])          one panel of outputs, from all the panels of inputs
//   spread(sums[P], input)             one panel of inputs' part of all the outputs
//
// These two may return sooner. A `multiply` or settle(sums) must follow, and only the latter lets anything but another
// product use their sums. It must also come before the end of a loop, or ptxas adds a wait of its own. Unless the
// engine has kChains, a start_multiply must be settled before the next product.
//
//   start_multiply(sums, inputs[P])
//   start_spread_back(sums[P], grad)   the backward pass of the last `multiply`, with the same sheets transposed
//
// It has the stacks' `input_bias` and `output_bias`, and it reads a tile's inputs:
//
//   read<Panels>(floats, rows, first)   in either type
//   read(words, rows, first)            a panel of type T
//   read(words, planes, first)          likewise
//
// It may fetch those long before. So each kernel has a `list_inputs`, which must name them in the order of the reads.
//
// Past kWidestInRegisters, the transition gives set_aside(inputs[P]) the inputs of all of a tile's `multiply`.
//
// If it has kSumsOutput, a tail's backward pass calls add_to_output_sums(grad[P], input[P]) once for each tile.
#pragma once

#include "ops/pair_layers/fused/tile.cuh"

namespace sidelong::layers {

template <int P>
inline constexpr bool kFitsInRegisters = P * kPanel <= kWidestInRegisters;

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

template <class T>
SIDELONG_DEVICE float float_at(const PanelSums& x, int i) {
  return x[i];
}

template <class T>
SIDELONG_DEVICE float float_at(const PanelWords& x, int i) {
  return widened<T>(x, i);
}

// To the compiler, the words are then new values.
SIDELONG_DEVICE void copy_in_place(PanelWords& x, const Fused& step) {
#pragma unroll
  for (std::uint32_t& word : x) word ^= step.zero;
}
SIDELONG_DEVICE void copy_in_place(const PanelSums& /*x*/, const Fused& /*step*/) {}

// A stack's late weight (stack.h), for the kernels of a forward pass. It is absent if `first` is 0.
struct LateWeight {
  const float* line = nullptr;
  int first = 0;
};

// The tile with zero mean and unit variance, rounded, as the left operand of products. It is zero at pads.
template <class T, int P>
struct Normed {
  static constexpr int kFloats = 2 * P * kUnitFloats;

  PanelWords panels[P];
  float inverse_deviation[2];

  template <class Engine>
  SIDELONG_DEVICE Normed(const Fused& step, const WarpTile<T>& tile, Engine& engine, LateWeight weight = {}) {
    float x[kFloats];
    engine.template read<P>(x, tile.rows(step.z), 0);
    normalize(x, step.how, weight);
  }

  template <class Engine>
  SIDELONG_DEVICE Normed(const TilePlanes& planes, Normalization how, Engine& engine, LateWeight weight = {}) {
#pragma unroll
    for (int p = 0; p < P; ++p) engine.read(panels[p], planes, p * kPanel);
    float x[kFloats];
#pragma unroll
    for (int i = 0; i < kFloats; ++i) x[i] = (*this)[i];
    normalize(x, how, weight);
  }

  SIDELONG_DEVICE float operator[](int i) const {
    return widened<T>(panels[i / (2 * kUnitFloats)], i % (2 * kUnitFloats));
  }

  // As n, or if there is room as [n | 1], of stack.h. The products take one octet from the 1 on.
  SIDELONG_DEVICE void store(const WarpTile<T>& tile, const Matrix& to) const {
    const TileRows<T> rows = tile.rows(to);
#pragma unroll
    for (int p = 0; p < P; ++p) rows.template store_words<2>(panels[p], p * kPanel);
    if (to.shape[1] <= P * kPanel) return;
    const std::uint32_t ones[kUnitWords] = {cuda::pack<T>(tile.is_real(0), 0), cuda::pack<T>(tile.is_real(1), 0)};
    if (first_own_channel() == 0) rows.store_words(ones, P * kPanel);
  }

  // Calls use(panel, its floats) with the gradient of the norm's input, for that of its output, in floats or in words.
  template <class Panel, class Use>
  SIDELONG_DEVICE void pass_back(const Fused& step, Panel (&grads)[P], const Use& use) {
    const auto grad = [&](int i) { return float_at<T>(grads[i / (2 * kUnitFloats)], i % (2 * kUnitFloats)); };
    float shift[2], slope[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      shift[side] = step.how.rms ? 0 : row_mean<P>(side, grad) * inverse_deviation[side];
      slope[side] = row_mean<P>(side, [&](int i) { return grad(i) * (*this)[i]; }) * inverse_deviation[side];
    }
#pragma unroll
    for (int p = 0; p < P; ++p) {
      // Or it would keep the widened words from above, which take twice the registers.
      copy_in_place(panels[p], step), copy_in_place(grads[p], step);
      PanelSums result;
#pragma unroll
      for (int i = 0; i < 2 * kUnitFloats; ++i) {
        const int at = p * 2 * kUnitFloats + i, side = side_of(i);
        result[i] = fmaf(-slope[side], (*this)[at], fmaf(grad(at), inverse_deviation[side], -shift[side]));
      }
      use(p, result);
    }
  }

 private:
  SIDELONG_DEVICE void normalize(float (&x)[kFloats], Normalization how, LateWeight weight) {
    float mean[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) mean[side] = how.rms ? 0 : row_mean<P>(side, [&](int i) { return x[i]; });
#pragma unroll
    for (int i = 0; i < kFloats; ++i) x[i] -= mean[side_of(i)];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float squares[4] = {};  // chains, which take a third fewer instructions than a tree
#pragma unroll
      for (int i = 0; i < kFloats; ++i) {
        if (side_of(i) == side) squares[i / 4 % 4] = fmaf(x[i], x[i], squares[i / 4 % 4]);
      }
      const float total = cuda::sum_across((squares[0] + squares[1]) + (squares[2] + squares[3]), kQuad);
      const float variance = fmaf(total, 1.0F / (P * kPanel), how.eps);
      inverse_deviation[side] = variance <= 0 ? 0 : rsqrtf(variance);
    }
#pragma unroll
    for (int i = 0; i < kFloats; ++i) x[i] *= inverse_deviation[side_of(i)];
    if (weight.first != 0) {
#pragma unroll
      for (int unit = 0; unit < 2 * P; ++unit) {
        float factors[kUnitFloats];
        start_unit(factors, weight.line, weight.first + unit * kUnit);
#pragma unroll
        for (int i = 0; i < kUnitFloats; ++i) x[unit * kUnitFloats + i] *= factors[i];
      }
    }
#pragma unroll
    for (int p = 0; p < P; ++p) round_units<T, 2>(panels[p], x + p * 2 * kUnitFloats);
  }
};

// Takes an even number of products with `inputs`, each while the last one's results are used. start(sums, i) gives the
// i-th its bias, and use(sums, i) has its results.
template <int P, class Engine, class Start, class Use>
SIDELONG_DEVICE void overlap_products(int first, int end, const PanelWords (&inputs)[P], Engine& engine,
                                      const Start& start, const Use& use) {
  PanelSums even, odd;
  const auto use_during_next = [&](PanelSums& ready, PanelSums& next, int i) {
    engine.start_multiply(next, inputs);
    use(ready, i);
    if (i + 2 < end) start(ready, i + 2);
    engine.settle(next);
  };
  start(even, first);
  engine.start_multiply(even, inputs);
  start(odd, first + 1);
  engine.settle(even);
#pragma unroll 1
  for (int i = first;; i += 2) {
    use_during_next(even, odd, i);
    if (i + 2 == end) break;
    use_during_next(odd, even, i + 1);
  }
  use(odd, end - 1);
}

// Calls visit(index among a unit's floats, offset in the tensor, whether that exists) for the thread's heads of a pair
// bias, but for those that no thread has.
template <class T, class Visit>
SIDELONG_DEVICE void for_each_head(const WarpTile<T>& tile, const PairTensor& bias, const Visit& visit) {
  const int heads = static_cast<int>(bias.shape[3]);
  const std::int64_t start = tile.offset(bias, 0) + first_own_channel() * bias.stride[3];
#pragma unroll
  for (int c = 0; c < kOctet; ++c) {
    if (c >= heads) break;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const std::int64_t at = start + c * bias.stride[3] + 2 * side * bias.stride[2];
      visit(index_of(side, c), at, tile.is_real(side) && first_own_channel() + c < heads);
    }
  }
}

// A number for each of the thread's two pairs. It is loaded early, and waited for only in `values`.
class Factors {
 public:
  Factors() = default;
  template <class T>
  SIDELONG_DEVICE Factors(const WarpTile<T>& tile, const PairTensor& tensor)
      : sides_{tile.factor(tensor, 0), tile.factor(tensor, 1)}, type_(tensor.type) {}

  SIDELONG_DEVICE float2 values() const { return {sides_[0].value(type_), sides_[1].value(type_)}; }

 private:
  Element sides_[2];
  DataType type_;
};

SIDELONG_DEVICE float side_for(float2 sides, int i) { return side_of(i) == 0 ? sides.x : sides.y; }

SIDELONG_HOST_DEVICE bool scales_channels(const Fused& step) { return step.dropout_scale.stride[3] != 0; }

// What multiplies the update, and its gradient: the dropout, and the transition's mask.
template <class T>
class UpdateScale {
 public:
  SIDELONG_DEVICE UpdateScale(const Fused& step, const WarpTile<T>& tile, const PairTensor& mask = {})
      : step_(step), tile_(tile), has_mask_(mask) {
    if (has_mask_) mask_ = {tile, mask};
    if (scales_pairs()) by_pair_ = {tile, step.dropout_scale};
  }

  template <class Engine>
  SIDELONG_DEVICE void apply(PanelSums& x, int first, Engine& engine) const {
    if (has_mask_) multiply(x, mask_);
    if (scales_pairs()) multiply(x, by_pair_);
    if (!scales_channels(step_)) return;
    PanelSums scale;
    engine.template read<1>(scale, tile_.rows(step_.dropout_scale), first);
#pragma unroll
    for (int i = 0; i < 2 * kUnitFloats; ++i) x[i] *= scale[i];
  }

 private:
  SIDELONG_DEVICE bool scales_pairs() const { return step_.dropout_scale && !scales_channels(step_); }

  SIDELONG_DEVICE static void multiply(PanelSums& x, const Factors& factors) {
    const float2 sides = factors.values();
#pragma unroll
    for (int i = 0; i < 2 * kUnitFloats; ++i) x[i] *= side_for(sides, i);
  }

  const Fused& step_;
  const WarpTile<T>& tile_;
  bool has_mask_;
  Factors mask_, by_pair_;
};

// Adds the residual to a panel, and writes that to `to`.
template <class T, class Engine>
SIDELONG_DEVICE void write_panel(const Fused& step, const WarpTile<T>& tile, PanelSums& x, const PairTensor& to,
                                 int first, Engine& engine) {
  if (step.residual) {
    PanelSums residual;
    engine.template read<1>(residual, tile.rows(step.residual), first);
#pragma unroll
    for (int i = 0; i < 2 * kUnitFloats; ++i) x[i] += residual[i];
  }
  tile.rows(to).template store<2>(x, first);
}

template <class T, class Engine>
SIDELONG_DEVICE void finish_panel(const Fused& step, const WarpTile<T>& tile, const UpdateScale<T>& scale,
                                  PanelSums& update, int first, Engine& engine) {
  scale.apply(update, first, engine);
  write_panel(step, tile, update, step.out, first, engine);
}

// The reads of finish_panel, for all the panels.
template <class List>
constexpr void list_finish(const Fused& step, List& list) {
  for (int first = 0; first < step.z.shape[3]; first += kPanel) {
    if (scales_channels(step)) list.panel(step.dropout_scale, first);
    list.panel(step.residual, first);
  }
}

template <class T, class Engine>
SIDELONG_DEVICE void read_update_gradient(PanelSums& grad, const Fused& step, const WarpTile<T>& tile,
                                          const UpdateScale<T>& scale, int first, Engine& engine) {
  engine.template read<1>(grad, tile.rows(step.grad_out), first);
  scale.apply(grad, first, engine);
}

// All of it, rounded, for an update that has no gate. It also goes to `kept`.
template <class T, int P, class Engine>
SIDELONG_DEVICE void read_update_gradient(PanelWords (&grad)[P], const Fused& step, const WarpTile<T>& tile,
                                          const UpdateScale<T>& scale, const Matrix& kept, Engine& engine) {
#pragma unroll
  for (int p = 0; p < P; ++p) {
    PanelSums x;
    read_update_gradient(x, step, tile, scale, p * kPanel, engine);
    round_units<T, 2>(grad[p], x);
    tile.rows(kept).template store_words<2>(grad[p], p * kPanel);
  }
}

template <class List>
constexpr void list_update_gradient(const Fused& step, List& list) {
  for (int first = 0; first < step.z.shape[3]; first += kPanel) {
    list.panel(step.grad_out, first);
    if (scales_channels(step)) list.panel(step.dropout_scale, first);
  }
}

template <int P, class Engine>
SIDELONG_DEVICE void start_update(PanelSums (&update)[P], const Engine& engine) {
#pragma unroll
  for (int p = 0; p < P; ++p) start_panel(update[p], engine.output_bias, p * kPanel);
}

// sums += the tile's rows of a matrix, times the next sheets.
template <class T, int P, class Engine>
SIDELONG_DEVICE void add_product(PanelSums (&sums)[P], const WarpTile<T>& tile, const Matrix& m, Engine& engine) {
  const TileRows<T> rows = tile.rows(m);
  const int channels = m ? static_cast<int>(m.shape[1]) : 0;
#pragma unroll 1
  for (int first = 0; first < channels; first += kPanel) {
    PanelWords input;
    engine.read(input, rows, first);
    engine.spread(sums, input);
  }
}

// From the gradient of the normed z to that of z. It reads the residual.
template <class T, int P, class Engine>
SIDELONG_DEVICE void write_gradient_of_z(const Fused& step, const WarpTile<T>& tile, Normed<T, P>& x,
                                         PanelSums (&grad)[P], Engine& engine) {
  x.pass_back(step, grad,
              [&](int p, PanelSums& result) { write_panel(step, tile, result, step.grad_z, p * kPanel, engine); });
}

}  // namespace sidelong::layers
