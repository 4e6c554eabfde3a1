#include "ops/pair_attention/cuda/frame.h"

#include "ops/pair_attention/cuda/empty_rows.cuh"
#include "ops/pair_attention/cuda/exact_backward.cuh"

namespace sidelong::pair {
namespace {

// Adds up the heads of Frame::mask_sums, in order.
__global__ void sum_heads_kernel(const float* sums, std::int64_t heads, const Tensor gradient) {
  const std::int64_t keys = gradient.shape[4];
  for (std::int64_t i = cuda::grid_thread(); i < gradient.count(); i += cuda::grid_threads()) {
    float total = 0;
    for (std::int64_t head = 0; head < heads; ++head) total += sums[(i / keys * heads + head) * keys + i % keys];
    cuda::store(gradient, gradient.offset_of_element(i), total);
  }
}

}  // namespace

void open_frame(const Frame& frame, const cuda::Queue& queue) {
  for (const cuda::Staged& input : frame.inputs) cuda::copy_in(input, queue);
}

void close_frame(const Frame& frame, const cuda::Queue& queue) {
  const Problem& p = frame.problem;
  const Gradients& g = frame.gradients;
  if (frame.is_backward) add_redone_gradients(frame, queue);
  if (g.key_mask) {
    cuda::launch(sum_heads_kernel, cuda::elementwise_grid(g.key_mask.count(), queue), queue, frame.mask_sums, p.heads,
                 g.key_mask);
  }
  if (p.empty_is_mean && !frame.is_backward) write_mean_to_empty_queries(p, queue);
  if (p.empty_is_mean && g.v) add_empty_queries_to_grad_v(p, g, queue);
  for (const cuda::Staged& output : frame.outputs) cuda::copy_out(output, queue);
}

}  // namespace sidelong::pair
