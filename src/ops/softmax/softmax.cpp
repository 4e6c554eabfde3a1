// The public functions: check, then plan.
#include "sidelong/softmax.h"

#include "ops/softmax/check.h"
#include "ops/softmax/plan.h"

namespace sidelong {

using masked::kOperation;

std::string_view softmax_kernel(const SoftmaxInputs& inputs, const SoftmaxOptions& options, const Context& context) {
  masked::check_inputs(inputs, options);
  return name_of(Target(kOperation, inputs.x.device, context).hardware().family);
}

Plan plan_softmax(const SoftmaxInputs& inputs, const SoftmaxOptions& options, const SoftmaxOutputs& outputs,
                  const Context& context) {
  const masked::Problem p = masked::check_forward(inputs, options, outputs);
  Target target(kOperation, inputs.x.device, context);
  return publish(target.plan_with_clusters([&](const Hardware& on) { return masked::plan_forward(p, on); }), target);
}

void softmax(const SoftmaxInputs& inputs, const SoftmaxOptions& options, const SoftmaxOutputs& outputs,
             const Context& context) {
  plan_softmax(inputs, options, outputs, context).run();
}

Plan plan_softmax_backward(const std::optional<TensorView>& x, const SoftmaxOptions& options,
                           const SoftmaxOutputs& outputs, const SoftmaxGradients& gradients, const Context& context) {
  const masked::BackwardProblem checked = masked::check_backward(x, options, outputs, gradients);
  Target target(kOperation, outputs.out.device, context);
  const auto plan = [&](const Hardware& on) { return masked::plan_backward(checked.problem, checked.gradients, on); };
  return publish(target.plan_with_clusters(plan), target);
}

void softmax_backward(const std::optional<TensorView>& x, const SoftmaxOptions& options, const SoftmaxOutputs& outputs,
                      const SoftmaxGradients& gradients, const Context& context) {
  plan_softmax_backward(x, options, outputs, gradients, context).run();
}

}  // namespace sidelong
