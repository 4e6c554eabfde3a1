// Empty::kMean, as corrections to the results of Empty::kZero. They find the empty queries in `stats`.
#pragma once

#include "common/arena.h"
#include "cuda/device.h"
#include "pair_attention/problem.h"

namespace sidelong::pair {

// Gives a forward pass stats in the workspace, if it needs them and its caller keeps none.
void keep_stats_for_empty_queries(Problem& problem, Arena& arena);

void write_mean_to_empty_queries(const Problem& problem, const cuda::Queue& queue);

// gradients.out must already have the gate applied.
void add_empty_queries_to_grad_v(const Problem& problem, const Gradients& gradients, const cuda::Queue& queue);

}  // namespace sidelong::pair
