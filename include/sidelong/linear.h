// A float32 linear map on Hopper's tensor cores, as near the exact result as one by float32 arithmetic. It serves the
// protein models' diffusion, which keeps TF32 off.
#pragma once

#include <optional>

#include "sidelong/core.h"

namespace sidelong {

// out = x weight^T + bias, for float32 [tokens, channels], [features, channels] and [features], on a GPU that runs the
// family "sm90". Each last axis is contiguous. The rows of `x` and `weight` start at multiples of 16 bytes, there is at
// least one channel, and no axis passes 2^30. An infinite operand gives NaN.
Plan plan_linear(const TensorView& x, const TensorView& weight, const std::optional<TensorView>& bias,
                 const TensorView& out, const Context& context);

}  // namespace sidelong
