#pragma once

#include "sidelong/core.h"

namespace sidelong::adapter {

// A MatrixProduct by PyTorch's own, which follows its settings for threads, streams and TF32.
void matrix_product(const TensorView& a, const TensorView& b, const TensorView& c);

}  // namespace sidelong::adapter
