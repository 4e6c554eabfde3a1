#include "cuda/numeric.cuh"
#include "cuda/runtime.cuh"

namespace sidelong::cuda {
namespace {

__global__ void fill_kernel(const Strided<5> tensor, const float value) {
  for (std::int64_t i = grid_thread(); i < tensor.count(); i += grid_threads()) {
    store(tensor, tensor.offset_of_element(i), value);
  }
}

}  // namespace

void fill(const Strided<5>& tensor, float value, const Queue& queue) {
  launch(fill_kernel, elementwise_grid(tensor.count(), queue), queue, tensor, value);
}

}  // namespace sidelong::cuda
