// The passes that work token by token before the sweeps. They write what is constant along a line of the scores, in
// the form that a family's encoder gives it:
//
//   encoder.key(mask)                  for a key of a row
//   encoder.query(stats[2], delta)     for a query; all zeros for one that sees no key
#pragma once

#include "cuda/fragment.cuh"
#include "cuda/runtime.cuh"
#include "cuda/slots.cuh"
#include "pair_attention/cuda/lines.cuh"

namespace sidelong::pair {

using cuda::kQuad, cuda::kTileTokens;

inline int tiles_of(std::int64_t tokens) { return static_cast<int>(ceil_div(tokens, kTileTokens)); }

// The terms of one side, as [batch][heads][tiles][rows][64]; keys have one head. Tokens and rows are padded
// with keys that are hidden and queries that add nothing.
template <class Terms>
struct TermsArray {
  Terms* data;
  int heads;
  int tiles;
  int rows;

  static TermsArray take(Arena& arena, std::int64_t batch, std::int64_t rows, std::int64_t heads, std::int64_t tokens) {
    return {arena.take<Terms>(batch * rows * heads * tiles_of(tokens) * kTileTokens), static_cast<int>(heads),
            tiles_of(tokens), static_cast<int>(rows)};
  }

  SIDELONG_DEVICE Terms* tile(int batch, int head, int index, int row) const {
    const std::int64_t plane = std::int64_t{batch} * heads + (heads > 1 ? head : 0);
    return data + ((plane * tiles + index) * rows + row) * kTileTokens;
  }
};

inline constexpr int kKeyWarps = 8;

// A block takes a row.
template <class Terms, class Encoder>
__global__ void key_terms_kernel(const __grid_constant__ Problem p, const TermsArray<Terms> terms, float* offsets,
                                 const Encoder encoder) {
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
    largest = cuda::max_across(largest, cuda::kWarpSize);
    if (threadIdx.x % cuda::kWarpSize == 0) warp_largest[threadIdx.x / cuda::kWarpSize] = largest;
    __syncthreads();
    for (const float each : warp_largest) largest = fmaxf(largest, each);
    offset = mask_offset(largest);
  }
  if (threadIdx.x == 0 && row < p.rows) offsets[batch * p.rows + row] = offset;
  for (unsigned key = threadIdx.x; key < terms.tiles * kTileTokens; key += blockDim.x) {
    terms.tile(batch, 0, key / kTileTokens, row)[key % kTileTokens] = encoder.key(floor_finite(mask_at(key) - offset));
  }
}

// A block takes a tile of one head, and a quad takes a query.
template <class T, class Terms, class Encoder>
__global__ void query_terms_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g,
                                   const TermsArray<Terms> terms, const __grid_constant__ Strided gated,
                                   const Encoder encoder) {
  using cuda::kSlot;
  const unsigned head = blockIdx.x % terms.heads;
  const unsigned tile = blockIdx.x / terms.heads % terms.tiles;
  const unsigned row = blockIdx.x / terms.heads / terms.tiles % terms.rows;
  const unsigned batch = blockIdx.x / terms.heads / terms.tiles / terms.rows;
  const unsigned query = tile * kTileTokens + threadIdx.x / kQuad;
  const bool inside = row < p.rows && query < p.queries;
  float2 stats{-kInfinity, 0};
  if (inside) stats.x = *p.stats.at<float>(batch, row, head, query);
  if (inside && p.stats.shape[4] > 1) stats.y = *p.stats.at<float>(batch, row, head, query, 1);

  float delta = 0;
  for (int channel = static_cast<int>(threadIdx.x) % kQuad * kSlot; inside && channel < p.dim;
       channel += kQuad * kSlot) {
    const auto line = [&](const Strided& tensor) {
      return cuda::TypedLine<T, cuda::Access::kAligned>{tensor.at<T>(batch, row, head, query), 1};
    };
    cuda::Slot<T> out, grad, gate;
    line(p.out).load(out, channel);
    line(g.out).load(grad, channel);
#pragma unroll
    for (int i = 0; i < kSlot; ++i) delta += out[i] * grad[i];
    if (!p.gate) continue;
    line(p.gate).load(gate, channel);
    cuda::Values grad_gated, grad_gate;
#pragma unroll
    for (int i = 0; i < kSlot; ++i) {
      grad_gated[i] = grad[i] * cuda::sigmoid(gate[i]);
      grad_gate[i] = out[i] * grad[i] * cuda::sigmoid(-gate[i]);
    }
    line(gated).store(grad_gated, channel);
    if (g.gate) line(g.gate).store(grad_gate, channel);
  }
  delta = cuda::sum_across(delta, kQuad);
  if (threadIdx.x % kQuad != 0) return;
  if (inside && g.lse) delta -= *g.lse.at<float>(batch, row, head, query);
  terms.tile(batch, head, tile, row)[threadIdx.x / kQuad] =
      stats.x == -kInfinity ? encoder.query({0, 0}, 0) : encoder.query(stats, delta);
}

// Also writes the mask's offsets.
template <class Terms, class Encoder>
void write_key_terms(const Problem& problem, const TermsArray<Terms>& terms, const Offsets& offsets,
                     const Encoder& encoder, const cuda::Queue& queue) {
  cuda::launch(key_terms_kernel<Terms, Encoder>, {problem.batch * terms.rows, kKeyWarps * cuda::kWarpSize}, queue,
               problem, terms, offsets.mask, encoder);
}

// With a gate, also writes gradients.out times sigmoid(gate) to `gated`, and the gate's gradient if it is wanted.
template <class Terms, class Encoder>
void write_query_terms(const Problem& problem, const Gradients& gradients, const TermsArray<Terms>& terms,
                       const Strided& gated, const Encoder& encoder, const cuda::Queue& queue) {
  cuda::with_float_type(problem.q.type, [&]<class T>() {
    cuda::launch(query_terms_kernel<T, Terms, Encoder>,
                 {problem.batch * terms.rows * terms.tiles * terms.heads, kTileTokens * kQuad}, queue, problem,
                 gradients, terms, gated, encoder);
  });
}

}  // namespace sidelong::pair
