// What the two backward kernels share.
#pragma once

#include "ops/residual/cuda/access.cuh"

namespace sidelong::residual {

// Over a row, of the weighted gradient and of that times the standardized total.
struct Sums {
  float plain = 0;
  float along = 0;

  // Odd lanes carry one sum and even lanes the other, which halves the shuffles.
  SIDELONG_DEVICE Sums across(int lanes) const {
    if (lanes == 1) return *this;
    const bool odd = threadIdx.x % 2 != 0;
    float own = (odd ? along : plain) + __shfl_xor_sync(cuda::kFullWarp, odd ? plain : along, 1);
#pragma unroll
    for (int step = 2; step < cuda::kWarpSize; step *= 2) {
      const float other = __shfl_xor_sync(cuda::kFullWarp, own, step);
      if (step < lanes) own += other;
    }
    const float other = __shfl_xor_sync(cuda::kFullWarp, own, 1);
    return odd ? Sums{other, own} : Sums{own, other};
  }
};

void launch_narrow_backward(const BackwardPlan& plan, const cuda::Queue& queue);

}  // namespace sidelong::residual
