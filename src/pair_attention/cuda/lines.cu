#include "pair_attention/cuda/lines.cuh"

#include "cuda/runtime.cuh"

namespace sidelong::pair {
namespace {

using cuda::kWarpSize;

// A warp takes a line, and stops at the first values that rule an offset out.
__global__ void find_offsets_kernel(const __grid_constant__ Problem p, float* offsets) {
  const std::int64_t line = cuda::grid_thread() / kWarpSize;
  if (line >= p.bias_planes() * p.queries) return;
  const std::int64_t plane = line / p.queries;
  const std::int64_t start = p.pair_bias.offset(plane / p.bias_heads(), 0, plane % p.bias_heads(), line % p.queries);
  float largest = -kInfinity;
  for (std::int64_t first = 0; first < p.keys && largest < kMaskLikeBias; first += kWarpSize) {
    const std::int64_t key = first + threadIdx.x % kWarpSize;
    if (key < p.keys) largest = fmaxf(largest, cuda::load(p.pair_bias, start + key * p.pair_bias.stride[4]));
    largest = cuda::max_across(largest, kWarpSize);
  }
  if (threadIdx.x % kWarpSize == 0) offsets[line] = bias_offset(largest);
}

__global__ void sum_heads_kernel(const float* sums, std::int64_t heads, const Strided gradient) {
  const std::int64_t keys = gradient.shape[4];
  for (std::int64_t i = cuda::grid_thread(); i < gradient.count(); i += cuda::grid_threads()) {
    float total = 0;
    for (std::int64_t head = 0; head < heads; ++head) total += sums[(i / keys * heads + head) * keys + i % keys];
    cuda::store(gradient, gradient.offset_of_element(i), total);
  }
}

}  // namespace

void find_bias_offsets(const Problem& problem, const Offsets& offsets, const cuda::Queue& queue) {
  constexpr int kWarps = 16;
  const std::int64_t lines = problem.bias_planes() * problem.queries;
  cuda::launch(find_offsets_kernel, {ceil_div(lines, kWarps), kWarps * kWarpSize}, queue, problem, offsets.bias);
}

void sum_mask_gradient(const float* sums, std::int64_t heads, const Strided& gradient, const cuda::Queue& queue) {
  cuda::launch(sum_heads_kernel, cuda::elementwise_grid(gradient.count(), queue), queue, sums, heads, gradient);
}

}  // namespace sidelong::pair
