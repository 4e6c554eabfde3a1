#pragma once

#include "pair_attention/sm80/backward.cuh"
#include "pair_attention/sm80/forward.cuh"

namespace sidelong::pair::sm80 {

template <Arithmetic A, int Dim>
void launch_sweep(Sweep sweep, const Parameters& parameters, const cuda::Queue& queue) {
  const cuda::Grid grid{parameters.schedule.blocks(), parameters.block.warps * kWarpSize,
                        parameters.block.shared_bytes()};
  const auto launch = [&]<bool OneRow>() {
    cuda::launch(sweep == Sweep::kForward   ? forward_sweep<Config<Sweep::kForward, A, Dim, false>>
                 : sweep == Sweep::kQueries ? backward_sweep<Config<Sweep::kQueries, A, Dim, OneRow>>
                                            : backward_sweep<Config<Sweep::kKeys, A, Dim, OneRow>>,
                 grid, queue, parameters);
  };
  if (parameters.block.one_row) return launch.template operator()<has_one_row_form(A, Dim)>();
  launch.template operator()<false>();
}

}  // namespace sidelong::pair::sm80
