// The public functions: check, choose a kernel, run.
#include "sidelong/residual.h"

#include "common/pass.h"
#include "common/target.h"
#include "residual/arguments.h"

namespace sidelong {
namespace {

using residual::kAdd, residual::kNorm;

void forward(std::string_view operation, const residual::Forward& p, Device device, const Context& context) {
  const Target target(operation, device, context);
  if (p.rows == 0 || p.hidden == 0) return;
  target.run([&]<Kernel Level>() { residual::cpu_forward<Level>(p, context); },
             [&](const auto& queue) { residual::gpu_forward(p, target.kernel, queue); });
}

auto backward_pass(std::string_view operation, const residual::Backward& p, Device device, const Context& context) {
  return [p, target = Target(operation, device, context), &context](Arena& arena, bool run) {
    if (p.hidden == 0) return;
    target.run([&]<Kernel Level>() { residual::cpu_backward<Level>(p, context, arena, run); },
               [&](const auto& queue) { residual::gpu_backward(p, target.kernel, queue, arena, run); });
  };
}

auto add_backward_pass(const TensorView& grad_total, ResidualTerms gradients, const Context& context) {
  return backward_pass(kAdd, residual::check_add_backward(grad_total, gradients), grad_total.device, context);
}

auto norm_backward_pass(const Norm& norm, const ResidualNormOutputs& outputs, const ResidualNormGradients& gradients,
                        const Context& context) {
  return backward_pass(kNorm, residual::check_norm_backward(norm, outputs, gradients), outputs.total.device, context);
}

}  // namespace

std::string_view residual_kernel(ResidualTerms terms, const Context& context) {
  residual::check_terms(kAdd, terms);
  return name_of(Target(kAdd, terms[0].tensor.device, context).kernel);
}

void residual_add(ResidualTerms terms, const TensorView& total, const Context& context) {
  forward(kAdd, residual::check_add(terms, total), total.device, context);
}

std::size_t residual_add_backward_workspace(const TensorView& grad_total, ResidualTerms gradients,
                                            const Context& context) {
  return measure(add_backward_pass(grad_total, gradients, context));
}

void residual_add_backward(const TensorView& grad_total, ResidualTerms gradients, const Context& context,
                           Workspace workspace) {
  run_in(kAdd, workspace, add_backward_pass(grad_total, gradients, context));
}

void residual_norm(ResidualTerms terms, const Norm& norm, const TensorView& normed, const ResidualNormOutputs& outputs,
                   const Context& context) {
  forward(kNorm, residual::check_norm(terms, norm, normed, outputs), normed.device, context);
}

std::size_t residual_norm_backward_workspace(const Norm& norm, const ResidualNormOutputs& outputs,
                                             const ResidualNormGradients& gradients, const Context& context) {
  return measure(norm_backward_pass(norm, outputs, gradients, context));
}

void residual_norm_backward(const Norm& norm, const ResidualNormOutputs& outputs,
                            const ResidualNormGradients& gradients, const Context& context, Workspace workspace) {
  run_in(kNorm, workspace, norm_backward_pass(norm, outputs, gradients, context));
}

}  // namespace sidelong
