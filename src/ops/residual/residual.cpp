// The public functions: check, then plan.
#include "sidelong/residual.h"

#include "ops/residual/check.h"
#include "ops/residual/plan.h"
#include "ops/residual/walk_plan.h"

namespace sidelong {
namespace {

using residual::kAdd, residual::kNorm;

Plan forward(const residual::ModulatedForward& p, const Target& target) {
  return publish(residual::plan_forward(p, target.hardware()), target);
}

Plan backward(const residual::AnyBackward& problem, Target target) {
  if (const auto* modulated = std::get_if<residual::ModulatedBackward>(&problem)) {
    const auto plan = [modulated](const Hardware& on) { return residual::plan_walk(*modulated, on); };
    return publish(target.plan_with_clusters(plan), target);
  }
  const auto& p = std::get<residual::Backward>(problem);
  return publish(target.plan_with_clusters([&](const Hardware& on) { return residual::plan_backward(p, on); }), target);
}

}  // namespace

std::string_view residual_kernel(ResidualTerms terms, const Context& context) {
  residual::check_terms(kAdd, terms);
  return name_of(Target(kAdd, terms[0].tensor.device, context).hardware().family);
}

Plan plan_residual_add(ResidualTerms terms, const TensorView& total, const Context& context) {
  const residual::ModulatedForward p = residual::check_add(terms, total);
  return forward(p, {kAdd, total.device, context});
}

void residual_add(ResidualTerms terms, const TensorView& total, const Context& context) {
  plan_residual_add(terms, total, context).run();
}

Plan plan_residual_add_backward(const TensorView& grad_total, ResidualTerms gradients, const Context& context,
                                GatedGradients gated) {
  const residual::AnyBackward p = residual::check_add_backward(grad_total, gradients, gated);
  return backward(p, {kAdd, grad_total.device, context});
}

std::size_t residual_add_backward_workspace(const TensorView& grad_total, ResidualTerms gradients,
                                            const Context& context, GatedGradients gated) {
  return plan_residual_add_backward(grad_total, gradients, context, gated).workspace_bytes();
}

void residual_add_backward(const TensorView& grad_total, ResidualTerms gradients, const Context& context,
                           Workspace workspace, GatedGradients gated) {
  plan_residual_add_backward(grad_total, gradients, context, gated).run(workspace);
}

Plan plan_residual_norm(ResidualTerms terms, const Norm& norm, const TensorView& normed,
                        const ResidualNormOutputs& outputs, const Context& context) {
  const residual::ModulatedForward p = residual::check_norm(terms, norm, normed, outputs);
  return forward(p, {kNorm, normed.device, context});
}

void residual_norm(ResidualTerms terms, const Norm& norm, const TensorView& normed, const ResidualNormOutputs& outputs,
                   const Context& context) {
  plan_residual_norm(terms, norm, normed, outputs, context).run();
}

Plan plan_residual_norm_backward(const Norm& norm, const ResidualNormOutputs& outputs,
                                 const ResidualNormGradients& gradients, const Context& context) {
  const residual::AnyBackward p = residual::check_norm_backward(norm, outputs, gradients);
  return backward(p, {kNorm, outputs.total.device, context});
}

std::size_t residual_norm_backward_workspace(const Norm& norm, const ResidualNormOutputs& outputs,
                                             const ResidualNormGradients& gradients, const Context& context) {
  return plan_residual_norm_backward(norm, outputs, gradients, context).workspace_bytes();
}

void residual_norm_backward(const Norm& norm, const ResidualNormOutputs& outputs,
                            const ResidualNormGradients& gradients, const Context& context, Workspace workspace) {
  plan_residual_norm_backward(norm, outputs, gradients, context).run(workspace);
}

}  // namespace sidelong
