// The small jobs before a sweep are independent, and each would take less time than its launch. They share one.
//
// A job has blocks(problem), which may be 0, and run(problem, block).
#pragma once

#include "cuda/overlap.cuh"
#include "cuda/runtime.cuh"
#include "pair_attention/problem.h"

namespace sidelong::pair {

inline constexpr int kJobThreads = 256;

template <class... All>
struct Jobs {
  explicit Jobs(const Problem& /*p*/) {}
  SIDELONG_DEVICE void run(const Problem& /*p*/, unsigned /*block*/) const {}
};

template <class First, class... Rest>
struct Jobs<First, Rest...> {
  First first;
  unsigned first_blocks;
  Jobs<Rest...> rest;

  Jobs(const Problem& p, const First& job, const Rest&... others)
      : first(job), first_blocks(job.blocks(p)), rest(p, others...) {}

  SIDELONG_DEVICE void run(const Problem& p, unsigned block) const {
    block < first_blocks ? first.run(p, block) : rest.run(p, block - first_blocks);
  }
};

template <class List>
__global__ __launch_bounds__(kJobThreads, 4) void jobs_kernel(const __grid_constant__ Problem p,
                                                              const __grid_constant__ List jobs) {
  cuda::let_next_kernel_start();
  jobs.run(p, blockIdx.x);
}

template <class... All>
void run_jobs(const Problem& p, const cuda::Queue& queue, const All&... jobs) {
  cuda::launch(jobs_kernel<Jobs<All...>>, {(jobs.blocks(p) + ...), kJobThreads}, queue, p, Jobs<All...>(p, jobs...));
}

}  // namespace sidelong::pair
