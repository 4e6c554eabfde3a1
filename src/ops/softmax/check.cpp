#include "ops/softmax/check.h"

#include <algorithm>
#include <string>

#include "core/check.h"

namespace sidelong::masked {
namespace {

constexpr std::string_view kAxes = "[..., queries, keys]";

// Checks tensors against x, or in the backward pass against the output.
class Checker {
 public:
  Checker(std::string_view name, const TensorView& model) : model_(model) {
    const Argument argument = (*this)(name, model).is_float();
    if (model.rank == 0) argument.reject("have shape " + std::string(kAxes), "[]");
    if (shape().back() > kMaxColumns) argument.reject("have at most 2^27 keys", std::to_string(shape().back()));
  }

  Argument operator()(std::string_view name, const TensorView& tensor) const {
    return {kOperation, name, tensor, model_.device};
  }
  std::span<const std::int64_t> shape() const { return shape_of(model_); }
  Rows rows(const Argument& argument) const { return rows_of(argument.tensor(), shape()); }

  Argument alike(std::string_view name, const TensorView& tensor) const {
    return (*this)(name, tensor).has_type({model_.type}).has_shape(shape(), kAxes);
  }

  Argument per_row(std::string_view name, const TensorView& tensor) const {
    TensorView expected = model_;
    expected.shape[model_.rank - 1] = 1;
    return (*this)(name, tensor).has_type({DataType::kFloat32}).has_shape(shape_of(expected), "[..., queries, 1]");
  }

 private:
  const TensorView& model_;
};

Problem check_options(const Checker& check, const SoftmaxOptions& options) {
  const auto shape = check.shape();
  const std::int64_t keys = shape.back();
  const std::int64_t queries = shape.size() > 1 ? shape[shape.size() - 2] : 1;
  const auto reach = [&](std::optional<std::int64_t> side) {
    if (side && *side < 0) reject(kOperation, "window", "have sides of 0 or more, or unlimited", std::to_string(*side));
    return std::min(side.value_or(keys + queries), keys + queries);
  };
  const std::int64_t diagonal = options.alignment == Alignment::kBottomRight ? keys - queries : 0;
  const std::int64_t right = reach(options.window_right);

  Problem p;
  p.rows = count_rows(shape);
  p.keys = static_cast<int>(keys);
  p.queries = Divisor(std::max<std::int64_t>(queries, 1));
  p.band_first = diagonal - reach(options.window_left);
  p.band_end = diagonal + (options.causal ? 0 : right) + 1;
  p.scale = check_finite(kOperation, "scale", options.scale);
  if (options.softcap) {
    p.softcap = check_finite(kOperation, "softcap", *options.softcap);
    if (p.softcap < std::numeric_limits<float>::min())
      reject(kOperation, "softcap", "be positive", to_string(*options.softcap));
    p.inverse_softcap = 1 / p.softcap;
  }
  return p;
}

}  // namespace

Problem check_inputs(const SoftmaxInputs& inputs, const SoftmaxOptions& options) {
  const Checker check("x", inputs.x);
  Problem p = check_options(check, options);
  const auto shape = check.shape();
  p.x = rows_of(inputs.x, shape);
  if (inputs.mask) {
    p.mask = check.rows(check("mask", *inputs.mask)
                            .has_type({DataType::kBool, inputs.x.type, DataType::kFloat32})
                            .broadcasts_to(shape, "x's shape"));
    p.true_hides = inputs.true_hides;
  }
  if (inputs.sinks) {
    if (shape.size() < 3)
      reject(kOperation, "x", "have shape [..., heads, queries, keys] under sinks", to_string(shape));
    check("sinks", *inputs.sinks).is_float().has_shape(shape.last(3).first(1), "[heads]");
    TensorView by_head = *inputs.sinks;
    by_head.rank = 3;
    by_head.shape[1] = by_head.shape[2] = 1;
    by_head.strides[1] = by_head.strides[2] = 0;
    p.sinks = rows_of(by_head, shape);
  }
  return p;
}

Problem check_forward(const SoftmaxInputs& inputs, const SoftmaxOptions& options, const SoftmaxOutputs& outputs) {
  const Checker check("x", inputs.x);
  Problem p = check_inputs(inputs, options);
  const Argument out = check.alike("out", outputs.out).is_writable().is_same_or_apart(inputs.x, "x");
  if (inputs.mask) out.is_apart(*inputs.mask, "mask");
  if (inputs.sinks) out.is_apart(*inputs.sinks, "sinks");
  p.out = check.rows(out);
  if (outputs.sink_weights)
    p.sink_weights = check.rows(check.per_row("sink_weights", *outputs.sink_weights).is_writable());
  return p;
}

BackwardProblem check_backward(const std::optional<TensorView>& x, const SoftmaxOptions& options,
                               const SoftmaxOutputs& outputs, const SoftmaxGradients& gradients) {
  const Checker check("out", outputs.out);
  Problem p = check_options(check, options);
  p.out = rows_of(outputs.out, check.shape());
  Gradients g;
  g.out = check.rows(check.alike("the gradient of out", gradients.out));
  if (gradients.x) {
    g.x = check.rows(check.alike("the gradient of x", *gradients.x)
                         .is_writable()
                         .is_same_or_apart(gradients.out, "the gradient of out")
                         .is_apart(outputs.out, "out"));
    if (options.softcap && !x) reject(kOperation, "x", "be given for its gradient under softcap", "none");
    if (options.softcap && x) p.x = check.rows(check.alike("x", *x));
  }
  if (gradients.mask) {
    g.mask = check.rows(
        check("the gradient of mask", *gradients.mask).is_float().has_shape(check.shape(), kAxes).is_writable());
  }
  if (gradients.sinks) {
    if (!outputs.sink_weights) reject(kOperation, "sink_weights", "be given for the gradient of sinks", "none");
    p.sink_weights = check.rows(check.per_row("sink_weights", *outputs.sink_weights));
    g.sinks = check.rows(check.per_row("the gradient of sinks", *gradients.sinks).is_writable());
  }
  return {p, g};
}

}  // namespace sidelong::masked
