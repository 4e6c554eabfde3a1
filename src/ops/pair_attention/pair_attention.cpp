// The public functions: check, then plan.
#include "sidelong/pair_attention.h"

#include "ops/pair_attention/check.h"
#include "ops/pair_attention/plan.h"

namespace sidelong {
namespace {

Plan plan_checked(pair::Pass pass, Device device, const Context& context) {
  pass.problem.allow_tf32 = context.allow_tf32;
  pass.problem.deterministic = context.deterministic;
  const Target target(pair::kOperation, device, context, pass.problem.scores());
  return publish(pair::plan(pass, target.hardware()), target);
}

}  // namespace

std::string_view pair_attention_kernel(const PairAttentionInputs& inputs, const Context& context) {
  const pair::Problem problem = pair::check_inputs(inputs);
  return name_of(pair::choose_family(problem, Target(pair::kOperation, inputs.q.device, context).hardware()));
}

Plan plan_pair_attention(const PairAttentionInputs& inputs, const PairAttentionOutputs& outputs,
                         const Context& context) {
  return plan_checked(pair::check_forward(inputs, outputs), inputs.q.device, context);
}

std::size_t pair_attention_workspace(const PairAttentionInputs& inputs, const PairAttentionOutputs& outputs,
                                     const Context& context) {
  return plan_pair_attention(inputs, outputs, context).workspace_bytes();
}

void pair_attention(const PairAttentionInputs& inputs, const PairAttentionOutputs& outputs, const Context& context,
                    Workspace workspace) {
  plan_pair_attention(inputs, outputs, context).run(workspace);
}

Plan plan_pair_attention_backward(const PairAttentionInputs& inputs, const PairAttentionOutputs& outputs,
                                  const PairAttentionGradients& gradients, const Context& context) {
  return plan_checked(pair::check_backward(inputs, outputs, gradients), inputs.q.device, context);
}

std::size_t pair_attention_backward_workspace(const PairAttentionInputs& inputs, const PairAttentionOutputs& outputs,
                                              const PairAttentionGradients& gradients, const Context& context) {
  return plan_pair_attention_backward(inputs, outputs, gradients, context).workspace_bytes();
}

void pair_attention_backward(const PairAttentionInputs& inputs, const PairAttentionOutputs& outputs,
                             const PairAttentionGradients& gradients, const Context& context, Workspace workspace) {
  plan_pair_attention_backward(inputs, outputs, gradients, context).run(workspace);
}

}  // namespace sidelong
