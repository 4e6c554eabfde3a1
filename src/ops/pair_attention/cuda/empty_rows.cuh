// Empty::kMean, as corrections to the results of Empty::kZero. They find the empty queries in `stats`.
#pragma once

#include "cuda/device.h"
#include "ops/pair_attention/problem.h"

namespace sidelong::pair {

void write_mean_to_empty_queries(const Problem& problem, const cuda::Queue& queue);

// gradients.out must already have the gate applied.
void add_empty_queries_to_grad_v(const Problem& problem, const Gradients& gradients, const cuda::Queue& queue);

}  // namespace sidelong::pair
