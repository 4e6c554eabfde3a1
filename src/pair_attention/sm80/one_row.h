#pragma once

#include "cuda/device.h"
#include "pair_attention/problem.h"

namespace sidelong::pair::sm80 {

// Both take aligned tensors.
bool fits_one_row_kernel(const Problem& problem);
void forward_one_row(const Problem& problem, const cuda::Queue& queue);

}  // namespace sidelong::pair::sm80
