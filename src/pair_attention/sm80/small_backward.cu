// With one row of a few hundred tokens, neither backward sweep fills the GPU. They are independent, so they share a
// launch.
#include "pair_attention/sm80/small_backward.cuh"

#include "pair_attention/sm80/backward.cuh"

namespace sidelong::pair::sm80 {
namespace {

constexpr int kResidentBlocks = 3;  // on a multiprocessor

template <Sweep S, Arithmetic A>
using OneRow = Config<S, A, kOneRowDim, true>;

template <Arithmetic A, class Queries = OneRow<Sweep::kQueries, A>, class Keys = OneRow<Sweep::kKeys, A>>
__global__ __launch_bounds__(Keys::kThreads,
                             kResidentBlocks) void both_sweeps(const __grid_constant__ Parameters queries,
                                                               const __grid_constant__ Parameters keys) {
  static_assert(Queries::kThreads <= Keys::kThreads);
  if (blockIdx.y == 0) {
    if (blockIdx.x < queries.schedule.blocks() && threadIdx.x < Queries::kThreads) sweep_queries<Queries>(queries);
  } else if (blockIdx.x < keys.schedule.blocks()) {
    sweep_keys<Keys>(keys);
  }
}

}  // namespace

bool fit_one_launch(const Parameters& queries, const Parameters& keys, const cuda::Queue& queue) {
  return keys.block.one_row &&
         queries.schedule.blocks() + keys.schedule.blocks() <= kResidentBlocks * queue.multiprocessors;
}

void sweep_in_one_launch(const Parameters& queries, const Parameters& keys, const cuda::Queue& queue) {
  const cuda::Grid grid{.blocks = std::max(queries.schedule.blocks(), keys.schedule.blocks()),
                        .threads = keys.block.warps * kWarpSize,
                        .shared_bytes = std::max(queries.block.shared_bytes(), keys.block.shared_bytes()),
                        .blocks_y = 2};
  const bool half = keys.problem.q.type == DataType::kFloat16;
  cuda::launch(half ? both_sweeps<Arithmetic::kHalf> : both_sweeps<Arithmetic::kBFloat16>, grid, queue, queries, keys);
}

}  // namespace sidelong::pair::sm80
