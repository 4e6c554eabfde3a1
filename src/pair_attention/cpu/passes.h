// The CPU family. Each pass takes its scratch memory from `arena`, and computes only if `run` is set.
#pragma once

#include "common/arena.h"
#include "common/hardware.h"
#include "pair_attention/problem.h"

namespace sidelong::pair {

template <Kernel Level>
void cpu_forward(const Problem& problem, const Context& context, Arena& arena, bool run);

template <Kernel Level>
void cpu_backward(const Problem& problem, const Gradients& gradients, const Context& context, Arena& arena, bool run);

}  // namespace sidelong::pair
