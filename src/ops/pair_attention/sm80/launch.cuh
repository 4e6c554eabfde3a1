// Finds the instance of a main kernel that a plan names.
#pragma once

#include "ops/pair_attention/sm80/backward.cuh"
#include "ops/pair_attention/sm80/forward.cuh"

namespace sidelong::pair::sm80 {

template <Arithmetic A, int Dim>
void launch_kernel_for(const Parameters& parameters, const cuda::Queue& queue) {
  const Kernel kernel = parameters.kernel;
  const cuda::Grid grid{parameters.schedule.blocks(), parameters.block.warps * kWarpSize,
                        parameters.block.shared_bytes()};
  const auto launch = [&]<bool OneRow>() {
    cuda::launch(kernel == Kernel::kForward ? forward_kernel<Config<Kernel::kForward, A, Dim, false>>
                 : kernel == Kernel::kDq    ? backward_kernel<Config<Kernel::kDq, A, Dim, OneRow>>
                                            : backward_kernel<Config<Kernel::kDkv, A, Dim, OneRow>>,
                 grid, queue, parameters);
  };
  if (parameters.block.one_row) return launch.template operator()<has_one_row_form(A, Dim)>();
  launch.template operator()<false>();
}

}  // namespace sidelong::pair::sm80
