// Checks the public arguments and turns them into what kernels take.
#pragma once

#include <string_view>

#include "ops/pair_attention/problem.h"
#include "sidelong/pair_attention.h"

namespace sidelong::pair {

inline constexpr std::string_view kOperation = "pair_attention";

// The problem without its outputs.
Problem check_inputs(const PairAttentionInputs& inputs);

Pass check_forward(const PairAttentionInputs& inputs, const PairAttentionOutputs& outputs);

Pass check_backward(const PairAttentionInputs& inputs, const PairAttentionOutputs& outputs,
                    const PairAttentionGradients& gradients);

}  // namespace sidelong::pair
