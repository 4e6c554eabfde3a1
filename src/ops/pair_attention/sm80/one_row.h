#pragma once

#include "cuda/device.h"
#include "ops/pair_attention/problem.h"

namespace sidelong::pair::sm80 {

// For aligned tensors.
void forward_one_row(const Problem& problem, int warps, const cuda::Queue& queue);

}  // namespace sidelong::pair::sm80
