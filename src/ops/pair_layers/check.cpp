#include "ops/pair_layers/check.h"

#include <algorithm>
#include <string>
#include <utility>

#include "core/aliasing.h"
#include "core/check.h"
#include "ops/pair_layers/saved.h"

namespace sidelong::layers {
namespace {

constexpr std::int64_t kMaxChannels = 1 << 20;
constexpr std::int64_t kMaxHeadDim = 128;  // of pair attention
constexpr std::string_view kPairAxes = "[*batch, rows, columns, width]";

// Axes that the view lacks, in front, are broadcast.
template <int Rank>
Strided<Rank> broadcast(const TensorView& view, std::span<const std::int64_t> shape) {
  Strided<Rank> result{.data = view.data, .type = view.type};
  std::fill_n(result.shape, Rank, 1);
  std::ranges::copy(shape, result.shape);
  const int lacking = static_cast<int>(shape.size()) - view.rank;
  for (int axis = 0; axis < view.rank; ++axis) {
    result.stride[lacking + axis] = view.shape[axis] == 1 ? 0 : view.strides[axis];
  }
  if (result.count() == 0) result.data = nullptr;
  return result;
}

template <int Rank>
Strided<Rank> to_strided(const Argument& argument) {
  return broadcast<Rank>(argument.tensor(), shape_of(argument.tensor()));
}

struct Size {
  std::string_view name;
  std::int64_t value;
};

// Builds a problem, one argument at a time.
class Checker {
 public:
  Checker(Kind kind, std::string_view name, const LayerInputs& inputs, bool swaps_axes)
      : problem{.kind = kind, .name = name, .device = inputs.z.device}, swaps_axes_(swaps_axes) {
    check_z(inputs.z);
    check_factors(inputs);
    problem.product_type = inputs.product_type.value_or(inputs.z.type);
    if (problem.product_type > DataType::kBFloat16) {
      reject(name, "product_type", "be float16, bfloat16 or float32", to_string(problem.product_type));
    }
    problem.normalization = {check_finite(name, "eps", inputs.eps), inputs.rms};
    if (inputs.eps < 0) reject(name, "eps", "not be negative", to_string(inputs.eps));
    problem.residual = inputs.residual;
  }

  Argument operator()(std::string_view name, const TensorView& view) const {
    return {problem.name, name, view, problem.device};
  }

  Size width() const { return {"width", problem.width()}; }

  // The size that a projection's weight gives to the layer.
  Size rows_of(std::string_view name, const Affine& affine, std::string_view size) const {
    const TensorView& weight = required_weight(name, affine);
    const Argument argument = (*this)(name, weight);
    if (weight.rank != 2 || weight.shape[0] < 1 || weight.shape[0] > kMaxChannels) {
      argument.reject("have shape [" + std::string(size) + ", width] with 1 to 2^20 rows", to_string(shape_of(weight)));
    }
    return {size, weight.shape[0]};
  }

  void add_norm(Stack& stack, std::string_view name, const Affine& affine, const Affine& gradient, Size size) const {
    NormWeights& norm = stack.norm;
    std::tie(norm.weight, norm.grad_weight) = parameter<1>(name, "", affine.weight, gradient.weight, {size});
    std::tie(norm.bias, norm.grad_bias) = parameter<1>(name, "'s bias", affine.bias, gradient.bias, {size});
  }

  void add(Stack& stack, std::string_view name, const Affine& affine, const Affine& gradient, Size out, Size in) const {
    required_weight(name, affine);
    Projection& p = stack.projections[stack.count++];
    std::tie(p.weight, p.grad_weight) = parameter<2>(name, "", affine.weight, gradient.weight, {out, in});
    std::tie(p.bias, p.grad_bias) = parameter<1>(name, "'s bias", affine.bias, gradient.bias, {out});
    p.first_row = std::exchange(stack.rows, stack.rows + out.value);
    stack.width = in.value;
  }

  PairTensor like_z(const Argument& argument) const {
    return oriented(to_strided<4>(argument.is_float().has_shape(problem.z.shape, kPairAxes)));
  }

  PairTensor like_out(const Argument& argument) const {
    if (problem.kind != Kind::kPairBias) return like_z(argument);
    const auto& [batch, rows, columns, width] = problem.z.shape;
    const std::int64_t shape[] = {batch, problem.input.rows, rows, columns};
    PairTensor out = to_strided<4>(argument.is_float().has_shape(shape, "[*batch, heads, rows, columns]"));
    std::rotate(out.shape + 1, out.shape + 2, out.shape + 4);
    std::rotate(out.stride + 1, out.stride + 2, out.stride + 4);
    return out;
  }

  void add_saved(const TensorView& view) {
    constexpr int kAlignment = 16;
    const std::int64_t bytes[] = {static_cast<std::int64_t>(lay_out_saved(problem).bytes)};
    const Argument saved = (*this)("saved", view).has_shape(bytes, "[layer_saved_bytes()]").is_contiguous();
    if (view.type != DataType::kUInt8) saved.reject("be uint8", to_string(view.type));
    if (const auto excess = reinterpret_cast<std::uintptr_t>(view.data) % kAlignment; excess != 0 && bytes[0] != 0) {
      saved.reject("start at a multiple of 16 bytes", std::to_string(excess) + " past one");
    }
    problem.has_saved = true;
    problem.saved = view.data;
  }

  Problem problem;

 private:
  void check_z(const TensorView& view) {
    const Argument z = (*this)("z", view).is_float();
    if (view.rank != 4) z.reject("have shape " + std::string(kPairAxes), to_string(shape_of(view)));
    const bool is_triangle = problem.kind == Kind::kMultiplication || problem.kind == Kind::kAttention;
    if (is_triangle && view.shape[1] != view.shape[2]) {
      z.reject("have as many rows as columns, in " + std::string(kPairAxes), to_string(shape_of(view)));
    }
    if (view.shape[3] < 1 || view.shape[3] > kMaxChannels) {
      z.reject("have a width (its last axis) of 1 to 2^20", std::to_string(view.shape[3]));
    }
    problem.z = oriented(to_strided<4>(z));
  }

  void check_factors(const LayerInputs& inputs) {
    if (problem.kind == Kind::kPairBias && (inputs.mask || inputs.dropout_scale || inputs.residual)) {
      reject(problem.name, "mask, dropout_scale and residual", "be absent", "one of them");
    }
    const auto shape = shape_of(inputs.z);
    if (inputs.mask) {
      const Argument mask = (*this)("mask", *inputs.mask);
      if (problem.kind == Kind::kAttention) mask.has_type({DataType::kBool});
      mask.has_type({DataType::kBool, DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32})
          .broadcasts_to(shape.first(3), "[*batch, rows, columns]");
      problem.mask = oriented(broadcast<4>(*inputs.mask, shape.first(3)));
    }
    if (inputs.dropout_scale) {
      (*this)("dropout_scale", *inputs.dropout_scale).is_float().broadcasts_to(shape, kPairAxes);
      problem.dropout_scale = oriented(broadcast<4>(*inputs.dropout_scale, shape));
    }
  }

  PairTensor oriented(PairTensor tensor) const {
    if (swaps_axes_) std::swap(tensor.stride[1], tensor.stride[2]);  // they are equally long
    return tensor;
  }

  const TensorView& required_weight(std::string_view name, const Affine& affine) const {
    if (!affine.weight) reject(problem.name, name, "have a weight", "none");
    return *affine.weight;
  }

  // A weight or a bias, and its gradient.
  template <int Rank>
  std::pair<Strided<Rank>, Strided<Rank>> parameter(std::string_view owner, std::string_view suffix,
                                                    const std::optional<TensorView>& value,
                                                    const std::optional<TensorView>& gradient,
                                                    const std::array<Size, Rank>& sizes) const {
    if (!value && !gradient) return {};
    std::int64_t shape[Rank];
    std::string axes;
    for (int axis = 0; axis < Rank; ++axis) {
      shape[axis] = sizes[axis].value;
      axes.append(axis == 0 ? "[" : ", ").append(sizes[axis].name).append(axis == Rank - 1 ? "]" : "");
    }
    const std::string name = std::string(owner).append(suffix);
    std::pair<Strided<Rank>, Strided<Rank>> both;
    if (value) both.first = to_strided<Rank>((*this)(name, *value).is_float().has_shape(shape, axes));
    if (gradient) {
      const std::string gradient_name = "the gradient of " + name;
      if (!value) reject(problem.name, gradient_name, "be absent, as that is", "a tensor");
      both.second = to_strided<Rank>((*this)(gradient_name, *gradient).is_float().has_shape(shape, axes).is_writable());
    }
    return both;
  }

  bool swaps_axes_;
};

Checker check_layer(const TriangleMultiplication& layer, const LayerInputs& inputs,
                    const TriangleMultiplication::Weights& grads) {
  Checker check(Kind::kMultiplication, "triangle_multiplication", inputs, layer.incoming);
  const auto& w = layer.weights;
  Stack& input = check.problem.input;
  const Size width = check.width();
  const Size hidden = check.rows_of("a", w.a, "hidden");
  check.add_norm(input, "norm_in", w.norm_in, grads.norm_in, width);
  check.add(input, "a", w.a, grads.a, hidden, width);
  check.add(input, "a_gate", w.a_gate, grads.a_gate, hidden, width);
  check.add(input, "b_gate", w.b_gate, grads.b_gate, hidden, width);
  check.add(input, "b", w.b, grads.b, hidden, width);
  check.add(input, "output_gate", w.output_gate, grads.output_gate, width, width);
  check.add_norm(check.problem.output, "norm_out", w.norm_out, grads.norm_out, hidden);
  check.add(check.problem.output, "output", w.output, grads.output, width, hidden);
  if (layer.incoming) {  // y[i, j] = sum a[k, i] b[k, j] is, with every axis swapped, y[i, j] = sum b[i, k] a[j, k]
    std::reverse(input.projections + kA, input.projections + kB + 1);
    for (int i = kA; i <= kB; ++i) input.projections[i].first_row = i * hidden.value;
  }
  return check;
}

Checker check_layer(const TriangleAttention& layer, const LayerInputs& inputs,
                    const TriangleAttention::Weights& grads) {
  Checker check(Kind::kAttention, "triangle_attention", inputs, layer.ending);
  const auto& w = layer.weights;
  Stack& input = check.problem.input;
  const Size width = check.width();
  const Size heads = check.rows_of("pair_bias", w.pair_bias, "heads");
  const Size hidden = check.rows_of("query", w.query, "heads * dim");
  if (hidden.value % heads.value != 0 || hidden.value / heads.value > kMaxHeadDim) {
    reject(check.problem.name, "query", "have 1 to 128 rows for each of pair_bias's " + std::to_string(heads.value),
           std::to_string(hidden.value) + " rows");
  }
  check.add_norm(input, "norm", w.norm, grads.norm, width);
  check.add(input, "query", w.query, grads.query, hidden, width);
  check.add(input, "key", w.key, grads.key, hidden, width);
  check.add(input, "value", w.value, grads.value, hidden, width);
  check.add(input, "gate", w.gate, grads.gate, hidden, width);
  check.add(input, "pair_bias", w.pair_bias, grads.pair_bias, heads, width);
  check.add(check.problem.output, "output", w.output, grads.output, width, hidden);
  check.problem.bias_is_swapped = layer.ending && !layer.transpose_bias;
  check.problem.empty = layer.empty;
  return check;
}

Checker check_layer(const Transition& layer, const LayerInputs& inputs, const Transition::Weights& grads) {
  Checker check(Kind::kTransition, "transition", inputs, false);
  const auto& w = layer.weights;
  Stack& input = check.problem.input;
  const Size width = check.width();
  const Size hidden = check.rows_of("hidden", w.hidden, "hidden");
  check.add_norm(input, "norm", w.norm, grads.norm, width);
  check.add(input, "hidden", w.hidden, grads.hidden, hidden, width);
  if (w.gate.weight || w.gate.bias || grads.gate.weight || grads.gate.bias) {
    check.add(input, "gate", w.gate, grads.gate, hidden, width);
  }
  check.add(check.problem.output, "output", w.output, grads.output, width, hidden);
  return check;
}

Checker check_layer(const PairBias& layer, const LayerInputs& inputs, const PairBias::Weights& grads) {
  Checker check(Kind::kPairBias, "pair_bias", inputs, false);
  const auto& w = layer.weights;
  const Size heads = check.rows_of("projection", w.projection, "heads");
  check.add_norm(check.problem.input, "norm", w.norm, grads.norm, check.width());
  check.add(check.problem.input, "projection", w.projection, grads.projection, heads, check.width());
  return check;
}

}  // namespace

template <PairLayer Layer>
Problem check_inputs(const Layer& layer, const LayerInputs& inputs) {
  return check_layer(layer, inputs, {}).problem;
}

template <PairLayer Layer>
Problem check_forward(const Layer& layer, const LayerInputs& inputs, const LayerOutputs& outputs) {
  Checker check = check_layer(layer, inputs, {});
  Problem& p = check.problem;
  p.is_in_place = p.z && is_same_view(outputs.out, inputs.z);
  const Argument out = check(p.is_in_place ? "z" : "out", outputs.out);
  p.out = check.like_out(out.is_writable());
  p.kind == Kind::kPairBias ? out.is_apart(inputs.z, "z") : out.is_same_or_apart(inputs.z, "z");
  if (inputs.mask) out.is_apart(*inputs.mask, "mask");
  if (inputs.dropout_scale) out.is_apart(*inputs.dropout_scale, "dropout_scale");
  if (outputs.saved) {
    if (p.is_in_place) reject(p.name, "saved", "be absent when z is overwritten", "a tensor");
    check.add_saved(*outputs.saved);
  }
  return p;
}

template <PairLayer Layer>
Problem check_backward(const Layer& layer, const LayerInputs& inputs, const TensorView& saved,
                       const LayerGradients<Layer>& gradients) {
  Checker check = check_layer(layer, inputs, gradients.weights);
  Problem& p = check.problem;
  p.is_backward = true;
  p.grad_out = check.like_out(check("the gradient of out", gradients.out));
  if (gradients.z) p.grad_z = check.like_z(check("the gradient of z", *gradients.z).is_writable());
  check.add_saved(saved);
  return p;
}

#define SIDELONG_INSTANTIATE(Layer)                                                      \
  template Problem check_inputs(const Layer&, const LayerInputs&);                       \
  template Problem check_forward(const Layer&, const LayerInputs&, const LayerOutputs&); \
  template Problem check_backward(const Layer&, const LayerInputs&, const TensorView&, const LayerGradients<Layer>&)

SIDELONG_INSTANTIATE(TriangleMultiplication);
SIDELONG_INSTANTIATE(TriangleAttention);
SIDELONG_INSTANTIATE(Transition);
SIDELONG_INSTANTIATE(PairBias);

}  // namespace sidelong::layers
