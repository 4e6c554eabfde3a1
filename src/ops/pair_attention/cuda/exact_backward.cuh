// The gradients of the queries that took the exact path of exact.cuh, as a correction to those of the other queries.
#pragma once

#include "ops/pair_attention/cuda/exact.cuh"
#include "ops/pair_attention/cuda/frame.h"
#include "ops/pair_attention/cuda/preprocess.cuh"

namespace sidelong::pair {

// A part of the preprocess kernel. It looks for marked queries, so that the correction can end at once if there are
// none. A warp takes a run of one head's stats at a time, and each block writes a flag of its own, so nothing needs
// zeroing.
struct FindRedone {
  static constexpr int kMostBlocks = kRedoneFlags;
  static constexpr int kInFlight = 8;
  static constexpr int kRun = kInFlight * cuda::kWarpSize;
  static constexpr int kWarps = kPreprocessThreads / cuda::kWarpSize;

  std::uint8_t* found;  // [kMostBlocks]

  SIDELONG_HOST_DEVICE static std::int64_t runs(const Problem& p) {
    return p.batch * p.rows * p.heads * ceil_div(p.queries, kRun);
  }
  SIDELONG_HOST_DEVICE static std::int64_t blocks(const Problem& p) {
    const std::int64_t enough = ceil_div(runs(p), kWarps);
    return enough < kMostBlocks ? enough : kMostBlocks;
  }

  SIDELONG_DEVICE void run(const Problem& p, unsigned block) const {
    const auto head_runs = static_cast<unsigned>(ceil_div(p.queries, kRun));
    const auto heads = static_cast<unsigned>(p.heads);
    const auto rows = static_cast<unsigned>(p.rows);
    bool marked = false;
    for (unsigned run = block * kWarps + threadIdx.x / cuda::kWarpSize; run < runs(p); run += kMostBlocks * kWarps) {
      const unsigned head = run / head_runs;
      const float* stats = p.stats.at<float>(head / heads / rows, head / heads % rows, head % heads);
      const int first = static_cast<int>(run % head_runs) * kRun + cuda::lane();
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int query = min(first + i * cuda::kWarpSize, static_cast<int>(p.queries) - 1);
        marked |= stats[query * p.stats.stride[3]] == kRedone;
      }
    }
    marked = __syncthreads_or(marked) != 0;
    if (threadIdx.x == 0) found[block] = marked ? 1 : 0;
  }
};

// Launch it after the kernels that write the gradients.
void add_redone_gradients(const Frame& frame, const cuda::Queue& queue);

}  // namespace sidelong::pair
