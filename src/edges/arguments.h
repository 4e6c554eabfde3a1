// Turns the public arguments into a checked problem, or throws.
#pragma once

#include "common/check.h"
#include "edges/steps.h"

namespace sidelong::edges {

// A checked tensor with the sizes that steps do not need.
struct Operand : Field {
  std::int64_t rows = 0;
  int dim = 1;
};

struct Tensors {
  Operand q, k, v, edge_key, edge_value, scores, weight;
};

struct Problem {
  EdgeOperation operation = EdgeOperation::kAttention;
  std::string_view name;
  Device device;
  Summary summary;                  // the host's
  const Summary* sorted = nullptr;  // the order's own, on its device
  Walk by_target, by_source;
  Tensors inputs;
  Operand keep;
  float scale = 1;
  Operand out;
  Statistics* statistics = nullptr;
  Operand grad_out;
  Tensors gradients;
};

void check_order(const Argument& order, const Summary& summary);

Problem check_inputs(const Edges& edges, const EdgeInputs& inputs);
Problem check_forward(const Edges& edges, const EdgeInputs& inputs, const EdgeOutputs& outputs);
Problem check_backward(const Edges& edges, const EdgeInputs& inputs, const EdgeOutputs& outputs,
                       const EdgeGradients& gradients);

}  // namespace sidelong::edges
