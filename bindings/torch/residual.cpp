#include "sidelong/residual.h"

#include <vector>

#include "adapter.h"

namespace sidelong::adapter {
namespace {

using Tensors = std::vector<Tensor>;
using Scales = std::vector<double>;

std::vector<ResidualTerm> terms_of(const Tensors& tensors, const Scales& scales,
                                   TensorView (*view)(const Tensor&) = view_of) {
  std::vector<ResidualTerm> terms(tensors.size());
  for (std::size_t i = 0; i < terms.size(); ++i) terms[i] = {view(tensors[i]), scales.at(i)};
  return terms;
}

std::string kernel_name(const Tensors& terms, const Scales& scales, const std::string& kernel) {
  return std::string(residual_kernel(terms_of(terms, scales), {.kernel = kernel}));
}

void add(const Tensors& terms, const Scales& scales, const std::string& kernel, const Tensor& total) {
  const TensorView view = output_view_of(total);
  run(total, {kernel},
      [&](const Context& context) { return plan_residual_add(terms_of(terms, scales), view, context); });
}

void add_backward(const Tensor& grad_total, const Tensors& grads, const Scales& scales, const std::string& kernel) {
  const TensorView view = view_of(grad_total);
  const auto gradients = terms_of(grads, scales, output_view_of);
  run(grad_total, {kernel},
      [&](const Context& context) { return plan_residual_add_backward(view, gradients, context); });
}

void norm(const Tensors& terms, const Scales& scales, const std::string& kernel, const Tensor& weight,
          const OptionalTensor& bias, double eps, bool rms, const Tensor& normed, const Tensor& total,
          const OptionalTensor& stats) {
  const ResidualNormOutputs outputs{output_view_of(total), view_of(stats)};
  const Norm settings{view_of(weight), view_of(bias), eps, rms};
  run(total, {kernel}, [&](const Context& context) {
    return plan_residual_norm(terms_of(terms, scales), settings, output_view_of(normed), outputs, context);
  });
}

void norm_backward(const Tensor& weight, bool rms, const Tensor& total, const Tensor& stats, const Tensor& grad_normed,
                   const OptionalTensor& grad_total, const Tensors& grads, const Scales& scales,
                   const std::string& kernel, const OptionalTensor& grad_weight, const OptionalTensor& grad_bias) {
  const Norm settings{.weight = view_of(weight), .rms = rms};
  const ResidualNormOutputs outputs{view_of(total), view_of(stats)};
  const auto terms = terms_of(grads, scales, output_view_of);
  const ResidualNormGradients gradients{view_of(grad_normed), view_of(grad_total), terms, view_of(grad_weight),
                                        view_of(grad_bias)};
  run(total, {kernel},
      [&](const Context& context) { return plan_residual_norm_backward(settings, outputs, gradients, context); });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(sidelong, m) {
  m.def("_residual_kernel(Tensor[] terms, float[] scales, str kernel) -> str");
  m.def("_residual_add_into(Tensor[] terms, float[] scales, str kernel, Tensor(a!) total) -> ()");
  m.def("_residual_add_backward_into(Tensor grad_total, Tensor(a!)[] grads, float[] scales, str kernel) -> ()");
  m.def(
      "_residual_norm_into(Tensor[] terms, float[] scales, str kernel, Tensor weight, Tensor? bias, float eps, bool "
      "rms, "
      "Tensor(a!) normed, Tensor(b!) total, Tensor(c!)? stats) -> ()");
  m.def(
      "_residual_norm_backward_into(Tensor weight, bool rms, Tensor total, Tensor stats, Tensor grad_normed, "
      "Tensor? grad_total, Tensor(a!)[] grads, float[] scales, str kernel, Tensor(b!)? grad_weight, "
      "Tensor(c!)? grad_bias) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(sidelong, CompositeExplicitAutograd, m) {
  m.impl("_residual_kernel", SIDELONG_BOX(kernel_name));
  m.impl("_residual_add_into", SIDELONG_BOX(add));
  m.impl("_residual_add_backward_into", SIDELONG_BOX(add_backward));
  m.impl("_residual_norm_into", SIDELONG_BOX(norm));
  m.impl("_residual_norm_backward_into", SIDELONG_BOX(norm_backward));
}

}  // namespace sidelong::adapter
