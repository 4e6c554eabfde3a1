#include "ops/residual/check.h"

#include <algorithm>

#include "core/check.h"

namespace sidelong::residual {
namespace {

using Names = std::array<std::string_view, kMaxTerms>;
constexpr Names kTerms = {"terms[0]", "terms[1]", "terms[2]", "terms[3]", "terms[4]"};
constexpr Names kScales = {"scales[0]", "scales[1]", "scales[2]", "scales[3]", "scales[4]"};

// Checks tensors against one that has the total's shape.
class Checker {
 public:
  Checker(std::string_view operation, std::string_view name, const TensorView& model, Device device)
      : operation_(operation), model_(model) {
    const Argument argument = Argument(operation, name, model, device).is_float();
    if (model.rank == 0) argument.reject("have shape [..., hidden]", "[]");
    if (shape().back() > kMaxColumns)
      argument.reject("have a hidden size of at most 2^27", std::to_string(shape().back()));
  }

  std::span<const std::int64_t> shape() const { return shape_of(model_); }
  Rows rows(const Argument& argument) const { return rows_of(argument.tensor(), shape()); }

  bool is_bias(const TensorView& tensor) const { return tensor.rank < model_.rank; }

  void set_sizes(Problem& p) const {
    p.rows = count_rows(shape());
    p.hidden = static_cast<int>(shape().back());
  }

  Argument full(std::string_view name, const TensorView& tensor) const {
    return floats(name, tensor).has_shape(shape(), "[..., hidden]");
  }
  Argument vector(std::string_view name, const TensorView& tensor) const {
    return floats(name, tensor).has_shape(shape().last(1), "[hidden]");
  }
  Argument term(std::string_view name, const TensorView& tensor) const {
    return tensor.rank == 1 ? vector(name, tensor) : full(name, tensor);
  }
  Argument stats(const TensorView& tensor) const {
    TensorView expected = model_;
    expected.shape[model_.rank - 1] = 2;
    return floats("stats", tensor).has_type({DataType::kFloat32}).has_shape(shape_of(expected), "[..., 2]");
  }
  float scale(ResidualTerms terms, std::size_t i) const {
    return check_finite(operation_, kScales.at(i), terms[i].scale);
  }

 private:
  Argument floats(std::string_view name, const TensorView& tensor) const {
    return Argument(operation_, name, tensor, model_.device).is_float();
  }

  std::string_view operation_;
  const TensorView& model_;
};

Checker checker_of(std::string_view operation, ResidualTerms terms) {
  if (terms.empty() || terms.size() > kMaxTerms) {
    reject(operation, "terms", "hold one to five tensors", std::to_string(terms.size()));
  }
  const auto full = std::ranges::max_element(terms, {}, [](const ResidualTerm& term) { return term.tensor.rank; });
  return {operation, kTerms.at(full - terms.begin()), full->tensor, terms[0].tensor.device};
}

Rows check_total(const Checker& check, ResidualTerms terms, std::string_view name, const TensorView& view) {
  const Argument total = check.full(name, view).is_writable();
  for (std::size_t i = 0; i < terms.size(); ++i) total.is_same_or_apart(terms[i].tensor, kTerms.at(i));
  return check.rows(total);
}

void check_weight(const Checker& check, const Norm& norm, Problem& p) {
  p.weight = check.rows(check.vector("weight", norm.weight));
  p.eps = check_finite(kNorm, "eps", norm.eps);
  if (p.eps < 0) reject(kNorm, "eps", "be 0 or more", to_string(norm.eps));
  p.rms = norm.rms;
}

void check_gradients(std::string_view operation, const Checker& check, ResidualTerms gradients, Backward& p) {
  if (gradients.size() > kMaxTerms)
    reject(operation, "the terms' gradients", "be at most five", std::to_string(gradients.size()));
  check.set_sizes(p);
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    const TensorView& view = gradients[i].tensor;
    Terms& kind = check.is_bias(view) ? p.biases : p.full;
    kind.list[kind.count++] = {check.rows(check.term("a term's gradient", view).is_writable()),
                               check.scale(gradients, i)};
  }
}

}  // namespace

Forward check_terms(std::string_view operation, ResidualTerms terms) {
  const Checker check = checker_of(operation, terms);
  Forward p;
  check.set_sizes(p);
  for (const bool biases : {false, true}) {
    for (std::size_t i = 0; i < terms.size(); ++i) {
      if (check.is_bias(terms[i].tensor) != biases) continue;
      p.terms.list[p.terms.count++] = {check.rows(check.term(kTerms.at(i), terms[i].tensor)), check.scale(terms, i)};
    }
  }
  return p;
}

Forward check_add(ResidualTerms terms, const TensorView& total) {
  Forward p = check_terms(kAdd, terms);
  p.total = check_total(checker_of(kAdd, terms), terms, "out", total);
  return p;
}

Forward check_norm(ResidualTerms terms, const Norm& norm, const TensorView& normed,
                   const ResidualNormOutputs& outputs) {
  Forward p = check_terms(kNorm, terms);
  const Checker check = checker_of(kNorm, terms);
  check_weight(check, norm, p);
  if (norm.bias) p.bias = check.rows(check.vector("bias", *norm.bias));
  p.total = check_total(check, terms, "total", outputs.total);
  p.normed = check.rows(check.full("normed", normed).is_writable().is_apart(outputs.total, "total"));
  if (outputs.stats) p.stats = rows_of(check.stats(*outputs.stats).is_writable().tensor(), shape_of(*outputs.stats));
  return p;
}

Backward check_add_backward(const TensorView& grad_total, ResidualTerms gradients) {
  const Checker check(kAdd, "the gradient of total", grad_total, grad_total.device);
  Backward p;
  check_gradients(kAdd, check, gradients, p);
  p.grad_total = rows_of(grad_total, check.shape());
  return p;
}

Backward check_norm_backward(const Norm& norm, const ResidualNormOutputs& outputs,
                             const ResidualNormGradients& gradients) {
  const Checker check(kNorm, "total", outputs.total, outputs.total.device);
  Backward p;
  check_gradients(kNorm, check, gradients.terms, p);
  check_weight(check, norm, p);
  if (!outputs.stats) reject(kNorm, "stats", "be those that the forward pass wrote", "none");
  p.stats = rows_of(check.stats(*outputs.stats).tensor(), shape_of(*outputs.stats));
  p.total = rows_of(outputs.total, check.shape());
  p.grad_normed = check.rows(check.full("the gradient of normed", gradients.normed));
  if (gradients.total) p.grad_total = check.rows(check.full("the gradient of total", *gradients.total));
  if (gradients.weight)
    p.grad_weight = check.rows(check.vector("the gradient of weight", *gradients.weight).is_writable());
  if (gradients.bias) p.grad_bias = check.rows(check.vector("the gradient of bias", *gradients.bias).is_writable());
  return p;
}

}  // namespace sidelong::residual
