// What the two kernels of a modulated call's backward pass share. walk.h explains the words.
#pragma once

#include "ops/residual/cuda/backward.cuh"
#include "ops/residual/cuda/gates.cuh"
#include "ops/residual/walk_plan.h"

namespace sidelong::residual {

// A group's place along its two axes, in the forms whose indices and steps have 32 bits.
struct GroupPlace {
  unsigned outer = 0;
  unsigned inner = 0;

  SIDELONG_DEVICE static GroupPlace of(const Walk& walk, std::int64_t group) {
    const auto inner = static_cast<unsigned>(walk.inner_axes > 0 ? walk.inner_sizes[0].divide(group) : 0);
    return {static_cast<unsigned>(group), inner};
  }

  SIDELONG_DEVICE std::byte* locate(const Operand& operand, unsigned row) const {
    const auto times = [](unsigned index, std::int64_t step) {
      return std::uint64_t{index} * static_cast<unsigned>(step);
    };
    return static_cast<std::byte*>(operand.data) + times(row, operand.run_step) + times(outer, operand.outer_step) +
           times(inner, operand.inner_steps[0]);
  }

  // Call it in each step of a loop. Hoisted out of that, every tensor's address would take two registers throughout.
  SIDELONG_DEVICE void forget_addresses() {
    outer = cuda::kept_in_register(outer);
    inner = cuda::kept_in_register(inner);
  }
};

void launch_narrow_walk(const WalkPlan& plan, const cuda::Queue& queue);

}  // namespace sidelong::residual
