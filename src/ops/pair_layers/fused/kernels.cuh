// What both families' fused kernels share. Thread blocks are persistent, and take the tiles in turn. Each warp owns 16
// pairs of a tile, from their loads to their stores, and needs no other warp's results.
#pragma once

#include "cuda/runtime.cuh"
#include "ops/pair_layers/fused/attention.cuh"
#include "ops/pair_layers/fused/multiplication.cuh"
#include "ops/pair_layers/fused/projection.cuh"
#include "ops/pair_layers/fused/transition.cuh"

namespace sidelong::layers {

template <DataType Type>
using ElementOf = std::conditional_t<Type == DataType::kFloat16, cuda::Half, cuda::BFloat16>;

// More warps hide more latency and save traffic for the weights, and registers bound them: a thread has about 160 with
// twelve warps on a multiprocessor, and 240 with eight.
template <int Width, class Step>
inline constexpr bool kNeedsMostRegisters =
    Width > kWidestInRegisters || (Width == kWidestInRegisters && (Step::kName == MultiplicationFrontBackward::kName ||
                                                                   Step::kName.ends_with("transition_backward")));

// Calls launch(the step, as its own type).
template <DataType Type, class Launch>
void with_step(const FusedStep& step, const Launch& launch) {
  std::visit(
      [&]<class Step>(const Step& each) {
        // Its planes would be float32, so the plan gives float16's multiplication to the row kernels.
        if constexpr (Type != DataType::kFloat16 || !Step::kName.starts_with("multiplication")) launch(each);
      },
      step);
}

}  // namespace sidelong::layers
