#pragma once

#include "sidelong/core.h"

namespace sidelong {

// size_of, which kernels use, for every type that an argument may have.
int element_size(DataType type);

bool is_same_view(const TensorView& a, const TensorView& b);

// False if the tensors lie apart, or interleave as slices of one tensor do. True if they have an element in
// common, and for the rare layouts where this cannot be told quickly.
bool may_overlap(const TensorView& a, const TensorView& b);

}  // namespace sidelong
