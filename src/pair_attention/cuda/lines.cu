#include "pair_attention/cuda/lines.cuh"

#include "cuda/runtime.cuh"

namespace sidelong::pair {
namespace {

__global__ void sum_heads_kernel(const float* sums, std::int64_t heads, const Strided gradient) {
  const std::int64_t keys = gradient.shape[4];
  for (std::int64_t i = cuda::grid_thread(); i < gradient.count(); i += cuda::grid_threads()) {
    float total = 0;
    for (std::int64_t head = 0; head < heads; ++head) total += sums[(i / keys * heads + head) * keys + i % keys];
    cuda::store(gradient, gradient.offset_of_element(i), total);
  }
}

}  // namespace

void sum_mask_gradient(const float* sums, std::int64_t heads, const Strided& gradient, const cuda::Queue& queue) {
  cuda::launch(sum_heads_kernel, cuda::elementwise_grid(gradient.count(), queue), queue, sums, heads, gradient);
}

}  // namespace sidelong::pair
