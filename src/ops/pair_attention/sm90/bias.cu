#include "ops/pair_attention/sm90/bias.cuh"

namespace sidelong::pair::sm90 {
namespace {

__global__ __launch_bounds__(kPreprocessThreads) void unpack_kernel(const float* sums, int copies,
                                                                    const __grid_constant__ Tensor gradient) {
  constexpr int kVectors = kTileScores / 4 / kPreprocessThreads;
  __shared__ SharedTile values;
  const BiasTile tile(gradient, gradient.shape[3], gradient.shape[4], blockIdx.x);
  cuda::launch_dependents();
  cuda::wait_for_previous_kernel();
  float totals[kVectors][4] = {};
  for (std::int64_t copy = 0; copy < copies; ++copy) {
    const auto* parts = reinterpret_cast<const float4*>(sums + (copy * gridDim.x + blockIdx.x) * kTileScores);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const float4 part = parts[v * kPreprocessThreads + threadIdx.x];
      totals[v][0] += part.x, totals[v][1] += part.y, totals[v][2] += part.z, totals[v][3] += part.w;
    }
  }
  const int thread = cuda::group_thread();
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const int first = (v * kPreprocessThreads + static_cast<int>(threadIdx.x)) / kGroupThreads * 4;
#pragma unroll
    for (int w = 0; w < 4; ++w) values[token_of(thread, side_of(w))][column_of(thread, first + w)] = totals[v][w];
  }
  __syncthreads();
  cuda::with_float_type(gradient.type, [&]<class T>() {
    tile.for_each_element<T>(values, [](int, bool inside, T& element, float& value) {
      if (inside) element = static_cast<T>(value);
    });
  });
}

}  // namespace

void unpack_bias_gradient(const float* sums, int copies, const Tensor& gradient, const cuda::Queue& queue) {
  const auto& shape = gradient.shape;
  const std::int64_t tiles = shape[0] * shape[2] * tiles_of(shape[3]) * tiles_of(shape[4]);
  cuda::launch(unpack_kernel, {.blocks = tiles, .threads = kPreprocessThreads, .dependent = true}, queue, sums, copies,
               gradient);
}

}  // namespace sidelong::pair::sm90
