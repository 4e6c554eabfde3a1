// Checks the public arguments and turns them into what kernels take.
#pragma once

#include "ops/softmax/problem.h"
#include "sidelong/softmax.h"

namespace sidelong::masked {

inline constexpr std::string_view kOperation = "softmax";

// The problem without its outputs.
Problem check_inputs(const SoftmaxInputs& inputs, const SoftmaxOptions& options);

Problem check_forward(const SoftmaxInputs& inputs, const SoftmaxOptions& options, const SoftmaxOutputs& outputs);

struct BackwardProblem {
  Problem problem;
  Gradients gradients;
};

BackwardProblem check_backward(const std::optional<TensorView>& x, const SoftmaxOptions& options,
                               const SoftmaxOutputs& outputs, const SoftmaxGradients& gradients);

}  // namespace sidelong::masked
