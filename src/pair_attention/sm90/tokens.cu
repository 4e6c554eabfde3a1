#include "pair_attention/sm90/tokens.cuh"

#include "cuda/runtime.cuh"

namespace sidelong::pair::sm90 {
namespace {

using cuda::kWarpSize;
using cuda::hopper::kQuad, cuda::hopper::kTileTokens;

constexpr int kKeyWarps = 8;

// A block takes a row.
__global__ void key_terms_kernel(const __grid_constant__ Problem p, const TermsArray terms, float* offsets,
                                 const float inverse_scale) {
  __shared__ float warp_largest[kKeyWarps];
  const int batch = static_cast<int>(blockIdx.x / terms.rows);
  const int row = static_cast<int>(blockIdx.x % terms.rows);
  const Strided& mask = p.key_mask;
  const auto mask_at = [&](int key) {
    if (row >= p.rows || key >= p.keys) return -kInfinity;
    if (!mask) return 0.0F;
    if (mask.type == DataType::kBool) return *mask.at<std::uint8_t>(batch, row, 0, 0, key) != 0 ? 0 : -kInfinity;
    return cuda::load(mask, mask.offset(batch, row, 0, 0, key));
  };

  float offset = 0;
  if (mask && mask.type != DataType::kBool) {
    float largest = -kInfinity;
    for (unsigned key = threadIdx.x; key < p.keys; key += blockDim.x) largest = fmaxf(largest, mask_at(key));
    largest = cuda::max_across(largest, kWarpSize);
    if (threadIdx.x % kWarpSize == 0) warp_largest[threadIdx.x / kWarpSize] = largest;
    __syncthreads();
    for (const float each : warp_largest) largest = fmaxf(largest, each);
    offset = mask_offset(largest);
  }
  if (threadIdx.x == 0 && row < p.rows) offsets[batch * p.rows + row] = offset;
  for (unsigned key = threadIdx.x; key < terms.tiles * kTileTokens; key += blockDim.x) {
    terms.tile(batch, 0, key / kTileTokens, row)[key % kTileTokens] =
        key_terms(floor_finite(mask_at(key) - offset) * inverse_scale);
  }
}

// A block takes a tile of one head, and a quad takes a query.
template <class T>
__global__ void query_terms_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g,
                                   const TermsArray terms, const __grid_constant__ Strided gated,
                                   const float inverse_scale) {
  const unsigned head = blockIdx.x % terms.heads;
  const unsigned tile = blockIdx.x / terms.heads % terms.tiles;
  const unsigned row = blockIdx.x / terms.heads / terms.tiles % terms.rows;
  const unsigned batch = blockIdx.x / terms.heads / terms.tiles / terms.rows;
  const unsigned query = tile * kTileTokens + threadIdx.x / kQuad;
  const bool inside = row < p.rows && query < p.queries;
  const float lse = inside ? *p.stats.at<float>(batch, row, head, query) : -kInfinity;

  float delta = 0;
  for (unsigned channel = threadIdx.x % kQuad * 8; inside && channel < p.dim; channel += kQuad * 8) {
    struct alignas(16) Vector {
      std::uint32_t words[4];
    };
    const auto vector = [&](const Strided& tensor) {
      return reinterpret_cast<Vector*>(tensor.at<T>(batch, row, head, query) + channel);
    };
    const Vector out = *vector(p.out);
    const Vector grad = *vector(g.out);
    float2 products[4];
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const float2 o = cuda::unpack<T>(out.words[w]);
      const float2 d = cuda::unpack<T>(grad.words[w]);
      products[w] = {o.x * d.x, o.y * d.y};
      delta += products[w].x + products[w].y;
    }
    if (!p.gate) continue;
    const Vector gate = *vector(p.gate);
    Vector grad_gated;
    Vector grad_gate;
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const float2 x = cuda::unpack<T>(gate.words[w]);
      const float2 d = cuda::unpack<T>(grad.words[w]);
      grad_gated.words[w] = cuda::pack<T>(d.x * cuda::sigmoid(x.x), d.y * cuda::sigmoid(x.y));
      grad_gate.words[w] = cuda::pack<T>(products[w].x * cuda::sigmoid(-x.x), products[w].y * cuda::sigmoid(-x.y));
    }
    *vector(gated) = grad_gated;
    if (g.gate) *vector(g.gate) = grad_gate;
  }
  delta = cuda::sum_across(delta, kQuad);
  if (threadIdx.x % kQuad != 0) return;
  if (inside && g.lse) delta -= *g.lse.at<float>(batch, row, head, query);
  terms.tile(batch, head, tile, row)[threadIdx.x / kQuad] =
      lse == -kInfinity ? query_terms(0, 0) : query_terms(lse * inverse_scale, delta);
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

void write_key_terms(const Problem& problem, const TermsArray& terms, float* offsets, const cuda::Queue& queue) {
  cuda::launch(key_terms_kernel, {problem.batch * terms.rows, kKeyWarps * kWarpSize}, queue, problem, terms, offsets,
               1 / logit_scale(problem.scale));
}

void write_query_terms(const Problem& problem, const Gradients& gradients, const TermsArray& terms,
                       const Strided& gated, const cuda::Queue& queue) {
  const bool half = problem.q.type == DataType::kFloat16;
  cuda::launch(half ? query_terms_kernel<cuda::Half> : query_terms_kernel<cuda::BFloat16>,
               {problem.batch * terms.rows * terms.tiles * terms.heads, kTileTokens * kQuad}, queue, problem, gradients,
               terms, gated, 1 / logit_scale(problem.scale));
}

void sum_mask_gradient(const float* sums, std::int64_t heads, const Strided& gradient, const cuda::Queue& queue) {
  cuda::launch(sum_heads_kernel, cuda::elementwise_grid(gradient.count(), queue), queue, sums, heads, gradient);
}

}  // namespace sidelong::pair::sm90
