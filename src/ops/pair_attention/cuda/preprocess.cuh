// The preprocess kernel. The small pieces of work before the main kernels are independent, and each would take less
// time than its launch, so they are parts of one launch. A part has blocks(problem), which may be 0, and run(problem,
// block).
#pragma once

#include "cuda/arch/dependent_launch.cuh"
#include "cuda/runtime.cuh"
#include "ops/pair_attention/problem.h"

namespace sidelong::pair {

inline constexpr int kPreprocessThreads = 256;

template <class... All>
struct Parts {
  explicit Parts(const Problem& /*p*/) {}
  SIDELONG_DEVICE void run(const Problem& /*p*/, unsigned /*block*/) const {}
};

template <class First, class... Rest>
struct Parts<First, Rest...> {
  First first;
  unsigned first_blocks;
  Parts<Rest...> rest;

  Parts(const Problem& p, const First& part, const Rest&... others)
      : first(part), first_blocks(part.blocks(p)), rest(p, others...) {}

  SIDELONG_DEVICE void run(const Problem& p, unsigned block) const {
    block < first_blocks ? first.run(p, block) : rest.run(p, block - first_blocks);
  }
};

template <class List>
__global__ __launch_bounds__(kPreprocessThreads, 4) void preprocess_kernel(const __grid_constant__ Problem p,
                                                                           const __grid_constant__ List parts) {
  cuda::launch_dependents();
  parts.run(p, blockIdx.x);
}

template <class... All>
void preprocess(const Problem& p, const cuda::Queue& queue, const All&... parts) {
  cuda::launch(preprocess_kernel<Parts<All...>>, {(parts.blocks(p) + ...), kPreprocessThreads}, queue, p,
               Parts<All...>(p, parts...));
}

}  // namespace sidelong::pair
