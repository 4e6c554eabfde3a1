#include "ops/residual/check.h"

#include <algorithm>

#include "core/axes.h"
#include "core/check.h"

namespace sidelong::residual {
namespace {

using Names = std::array<std::string_view, kMaxTerms>;
constexpr Names kTerms = {"terms[0]", "terms[1]", "terms[2]", "terms[3]", "terms[4]"};
constexpr Names kScales = {"scales[0]", "scales[1]", "scales[2]", "scales[3]", "scales[4]"};

// Python passes a gate as one of `scales`, so the messages name it that way.
constexpr const Names& kGates = kScales;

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

  bool is_vector(const TensorView& tensor) const { return tensor.rank == 1 && tensor.shape[0] == shape().back(); }

  // Whether the plain kernels can apply `norm` with this bias, or find this gradient of it.
  bool is_plain(const Norm& norm, const std::optional<TensorView>& bias) const {
    return norm.weight && is_vector(*norm.weight) && !norm.sigmoid && (!bias || is_vector(*bias));
  }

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
  Argument broadcast(std::string_view name, const TensorView& tensor) const {
    return floats(name, tensor).broadcasts_to(shape(), "[..., hidden]");
  }
  Argument like(std::string_view name, const TensorView& tensor, const TensorView& other, std::string_view axes) const {
    return floats(name, tensor).has_shape(shape_of(other), axes);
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

Argument check_total(const Checker& check, ResidualTerms terms, std::string_view name, const TensorView& view) {
  const Argument total = check.full(name, view).is_writable();
  for (std::size_t i = 0; i < terms.size(); ++i) {
    total.is_same_or_apart(terms[i].tensor, kTerms.at(i));
    if (const auto& gate = terms[i].gate) total.is_same_or_apart(*gate, kGates.at(i));
  }
  return total;
}

// The axis that most of the factors repeat along, among those that vary inside it; the outermost of equals.
Sharing find_sharing(std::span<const std::int64_t> shape, ResidualTerms terms, const Norm& norm = {}) {
  constexpr std::size_t kFactors = kMaxTerms + 2;
  std::array<const TensorView*, kFactors> factors = {address_of(norm.weight), address_of(norm.bias)};
  for (std::size_t i = 0; i < terms.size(); ++i) factors.at(2 + i) = address_of(terms[i].gate);
  std::array<bool, kFactors> varies = {};
  Sharing best;
  int most = 1;
  std::int64_t period = 1;
  for_each_leading_axis(factors, shape, [&](const MergedAxis<kFactors>& axis) {
    int repeating = 0;
    for (std::size_t i = 0; i < kFactors; ++i) {
      if (axis.strides.at(i) == 0 && varies.at(i)) ++repeating;
      if (axis.strides.at(i) != 0) varies.at(i) = true;
    }
    if (repeating >= most) most = repeating, best = {axis.size, period};
    period *= axis.size;
  });
  return best;
}

float check_eps(const Norm& norm) {
  const float eps = check_finite(kNorm, "eps", norm.eps);
  if (eps < 0) reject(kNorm, "eps", "be 0 or more", to_string(norm.eps));
  return eps;
}

void check_gradients(std::string_view operation, const Checker& check, ResidualTerms gradients, GatedGradients gated) {
  if (const std::size_t count = gradients.size() + gated.size(); count > kMaxTerms)
    reject(operation, "the terms' gradients", "be at most five", std::to_string(count));
  for (const ResidualTerm& gradient : gradients) {
    if (gradient.gate) reject(operation, "a term that has a gate", "be in `gated`", "one among the other gradients");
    check.term("a term's gradient", gradient.tensor).is_writable();
  }
  for (const GatedGradient& each : gated) {
    check.broadcast("a gate", each.gate);
    if (each.grad_term) check.term("a term's gradient", *each.grad_term).is_writable();
    if (!each.grad_gate) continue;
    if (!each.term) reject(operation, "a term", "be given for its gate's gradient", "none");
    check.term("a term", *each.term);
    check.like("a gate's gradient", *each.grad_gate, each.gate, "of the gate").is_writable();
  }
}

Backward plain_backward(const Checker& check, ResidualTerms gradients) {
  Backward p;
  check.set_sizes(p);
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    const TensorView& view = gradients[i].tensor;
    Terms& kind = check.is_bias(view) ? p.biases : p.full;
    kind.list[kind.count++] = {rows_of(view, check.shape()), check.scale(gradients, i)};
  }
  return p;
}

ModulatedBackward modulated_backward(std::string_view operation, const Checker& check, ResidualTerms gradients,
                                     GatedGradients gated) {
  ModulatedBackward p{.shape = {check.shape().begin(), check.shape().end()}};
  Formula& formula = p.formula;
  for (const GatedGradient& each : gated) {
    const int t = formula.terms++;
    formula.scales[t] = check_finite(operation, "a gated term's scale", each.scale);
    formula.sigmoid_gates[t] = each.sigmoid;
    p.tensors.at(kGate + t) = each.gate;
    p.tensors.at(kTerm + t) = each.grad_gate ? each.term : std::nullopt;
    p.tensors.at(kGradTerm + t) = each.grad_term;
    p.tensors.at(kGradGate + t) = each.grad_gate;
  }
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    const int t = formula.terms++;
    formula.scales[t] = check.scale(gradients, i);
    p.tensors.at(kGradTerm + t) = gradients[i].tensor;
  }
  return p;
}

}  // namespace

ModulatedForward check_terms(std::string_view operation, ResidualTerms terms) {
  const Checker check = checker_of(operation, terms);
  ModulatedForward p;
  check.set_sizes(p);
  for (const bool biases : {false, true}) {
    for (std::size_t i = 0; i < terms.size(); ++i) {
      const ResidualTerm& term = terms[i];
      if (check.is_bias(term.tensor) != biases) continue;
      const int t = p.terms.count++;
      p.terms.list[t] = {check.rows(check.term(kTerms.at(i), term.tensor)), check.scale(terms, i)};
      if (!term.gate) continue;
      p.gates[t] = {check.rows(check.broadcast(kGates.at(i), *term.gate)), term.sigmoid};
      p.is_modulated = true;
    }
  }
  return p;
}

ModulatedForward check_add(ResidualTerms terms, const TensorView& total) {
  ModulatedForward p = check_terms(kAdd, terms);
  const Checker check = checker_of(kAdd, terms);
  p.total = check.rows(check_total(check, terms, "out", total));
  if (p.is_modulated) p.sharing = find_sharing(check.shape(), terms);
  return p;
}

ModulatedForward check_norm(ResidualTerms terms, const Norm& norm, const TensorView& normed,
                            const ResidualNormOutputs& outputs) {
  ModulatedForward p = check_terms(kNorm, terms);
  const Checker check = checker_of(kNorm, terms);
  p.has_norm = true;
  p.is_modulated = p.is_modulated || !check.is_plain(norm, norm.bias);
  if (norm.weight) p.weight = check.rows(check.broadcast("weight", *norm.weight));
  if (norm.bias) p.bias = check.rows(check.broadcast("bias", *norm.bias));
  p.eps = check_eps(norm);
  p.rms = norm.rms;
  p.sigmoid_weight = norm.sigmoid;
  if (p.is_modulated) p.sharing = find_sharing(check.shape(), terms, norm);

  const Argument total = check_total(check, terms, "total", outputs.total);
  const Argument output = check.full("normed", normed).is_writable().is_apart(outputs.total, "total");
  const auto check_apart = [&](std::string_view name, const std::optional<TensorView>& tensor) {
    if (!tensor || !p.is_modulated) return;
    total.is_apart(*tensor, name);
    output.is_same_or_apart(*tensor, name);
  };
  check_apart("weight", norm.weight);
  check_apart("bias", norm.bias);
  p.total = check.rows(total);
  p.normed = check.rows(output);
  if (outputs.stats) p.stats = rows_of(check.stats(*outputs.stats).is_writable().tensor(), shape_of(*outputs.stats));
  return p;
}

AnyBackward check_add_backward(const TensorView& grad_total, ResidualTerms gradients, GatedGradients gated) {
  const Checker check(kAdd, "the gradient of total", grad_total, grad_total.device);
  check_gradients(kAdd, check, gradients, gated);
  if (!gated.empty()) {
    ModulatedBackward p = modulated_backward(kAdd, check, gradients, gated);
    p.tensors[kGradTotal] = grad_total;
    return p;
  }
  Backward p = plain_backward(check, gradients);
  p.grad_total = rows_of(grad_total, check.shape());
  return p;
}

AnyBackward check_norm_backward(const Norm& norm, const ResidualNormOutputs& outputs,
                                const ResidualNormGradients& gradients) {
  const Checker check(kNorm, "total", outputs.total, outputs.total.device);
  check_gradients(kNorm, check, gradients.terms, gradients.gated);
  if (norm.weight) check.broadcast("weight", *norm.weight);
  const float eps = check_eps(norm);
  if (!outputs.stats) reject(kNorm, "stats", "be those that the forward pass wrote", "none");
  check.stats(*outputs.stats);
  check.full("the gradient of normed", gradients.normed);
  if (gradients.total) check.full("the gradient of total", *gradients.total);
  if (gradients.weight) {
    if (!norm.weight) reject(kNorm, "weight", "be given for its gradient", "none");
    check.like("the gradient of weight", *gradients.weight, *norm.weight, "of the weight").is_writable();
  }
  if (gradients.bias) check.broadcast("the gradient of bias", *gradients.bias).is_writable();

  if (!gradients.gated.empty() || !check.is_plain(norm, gradients.bias)) {
    ModulatedBackward p = modulated_backward(kNorm, check, gradients.terms, gradients.gated);
    p.formula.has_norm = true;
    p.formula.rms = norm.rms;
    p.formula.sigmoid_weight = norm.sigmoid;
    p.tensors[kGradTotal] = gradients.total;
    p.tensors[kGradNormed] = gradients.normed;
    p.tensors[kTotal] = outputs.total;
    p.tensors[kStats] = outputs.stats;
    p.tensors[kWeight] = norm.weight;
    p.tensors[kGradWeight] = gradients.weight;
    p.tensors[kGradBias] = gradients.bias;
    return p;
  }
  const auto rows = [&check](const std::optional<TensorView>& view) {
    return view ? rows_of(*view, check.shape()) : Rows{};
  };
  Backward p = plain_backward(check, gradients.terms);
  p.eps = eps;
  p.rms = norm.rms;
  p.weight = rows(norm.weight);
  p.stats = rows_of(*outputs.stats, shape_of(*outputs.stats));
  p.total = rows(outputs.total);
  p.grad_normed = rows(gradients.normed);
  p.grad_total = rows(gradients.total);
  p.grad_weight = rows(gradients.weight);
  p.grad_bias = rows(gradients.bias);
  return p;
}

}  // namespace sidelong::residual
