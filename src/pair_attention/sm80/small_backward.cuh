#pragma once

#include "pair_attention/sm80/parameters.cuh"

namespace sidelong::pair::sm80 {

// Of the two sweeps' plans.
bool fit_one_launch(const Parameters& queries, const Parameters& keys, const cuda::Queue& queue);

void sweep_in_one_launch(const Parameters& queries, const Parameters& keys, const cuda::Queue& queue);

}  // namespace sidelong::pair::sm80
