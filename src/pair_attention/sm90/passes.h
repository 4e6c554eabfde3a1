// The Hopper family. Each pass takes its scratch memory from `arena`, and launches only if `run` is set.
#pragma once

#include "common/arena.h"
#include "cuda/device.h"
#include "pair_attention/problem.h"

namespace sidelong::pair::sm90 {

void forward(const Problem& problem, const cuda::Queue& queue, Arena& arena, bool run);
void backward(const Problem& problem, const Gradients& gradients, bool deterministic, const cuda::Queue& queue,
              Arena& arena, bool run);

}  // namespace sidelong::pair::sm90
