#pragma once

#include <span>

#include "adapter.h"

namespace sidelong::adapter {

// A MatrixProduct by PyTorch's own, which follows its settings for threads, streams and TF32. Each operand lies
// within one of `owners`, which are bytes.
void matrix_product(std::span<const Tensor> owners, const TensorView& a, const TensorView& b, const TensorView& c);

}  // namespace sidelong::adapter
