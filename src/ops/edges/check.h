// Turns the public arguments into a checked problem, or throws.
#pragma once

#include "core/check.h"
#include "ops/edges/problem.h"

namespace sidelong::edges {

void check_order(const Argument& order, const Summary& summary);

Problem check_inputs(const Edges& edges, const EdgeInputs& inputs);
Problem check_forward(const Edges& edges, const EdgeInputs& inputs, const EdgeOutputs& outputs);
Problem check_backward(const Edges& edges, const EdgeInputs& inputs, const EdgeOutputs& outputs,
                       const EdgeGradients& gradients);

}  // namespace sidelong::edges
