// The public functions of the operations over edges: check, then plan.
#include "sidelong/edges.h"

#include "ops/edges/check.h"
#include "ops/edges/plan.h"

namespace sidelong {
namespace {

Target target_of(const edges::Problem& p, const Context& context) {
  const int rows = std::max({p.summary.edges, p.summary.points[edges::kTarget], p.summary.points[edges::kSource]});
  return {p.name, p.device, context, static_cast<double>(rows) * p.by_target.heads * p.by_target.dim};
}

}  // namespace

std::string_view edge_kernel(const Edges& edges, const EdgeInputs& inputs, const Context& context) {
  return name_of(target_of(edges::check_inputs(edges, inputs), context).hardware().family);
}

Plan plan_edge_forward(const Edges& edges, const EdgeInputs& inputs, const EdgeOutputs& outputs,
                       const Context& context) {
  const edges::Problem p = edges::check_forward(edges, inputs, outputs);
  const Target target = target_of(p, context);
  return publish(edges::plan_forward(p, target.hardware()), target);
}

std::size_t edge_forward_workspace(const Edges& edges, const EdgeInputs& inputs, const EdgeOutputs& outputs,
                                   const Context& context) {
  return plan_edge_forward(edges, inputs, outputs, context).workspace_bytes();
}

void edge_forward(const Edges& edges, const EdgeInputs& inputs, const EdgeOutputs& outputs, const Context& context,
                  Workspace workspace) {
  plan_edge_forward(edges, inputs, outputs, context).run(workspace);
}

Plan plan_edge_backward(const Edges& edges, const EdgeInputs& inputs, const EdgeOutputs& outputs,
                        const EdgeGradients& gradients, const Context& context) {
  const edges::Problem p = edges::check_backward(edges, inputs, outputs, gradients);
  const Target target = target_of(p, context);
  return publish(edges::plan_backward(p, target.hardware()), target);
}

std::size_t edge_backward_workspace(const Edges& edges, const EdgeInputs& inputs, const EdgeOutputs& outputs,
                                    const EdgeGradients& gradients, const Context& context) {
  return plan_edge_backward(edges, inputs, outputs, gradients, context).workspace_bytes();
}

void edge_backward(const Edges& edges, const EdgeInputs& inputs, const EdgeOutputs& outputs,
                   const EdgeGradients& gradients, const Context& context, Workspace workspace) {
  plan_edge_backward(edges, inputs, outputs, gradients, context).run(workspace);
}

}  // namespace sidelong
