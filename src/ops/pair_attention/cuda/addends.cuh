// The preprocess parts that write each token's addends: what is added to all of its scores. A key's is its mask, and a
// query's are its log-sum-exp and delta. Each family has an encoder that gives them the form that its kernels want:
//
//   encoder.key(mask)                  for a key of a row
//   encoder.query(stats[2], delta)     for a query; all zeros for one that sees no key
#pragma once

#include <climits>

#include "cuda/fragment.cuh"
#include "cuda/rows/row_views.cuh"
#include "ops/pair_attention/cuda/bias.cuh"
#include "ops/pair_attention/cuda/frame.h"
#include "ops/pair_attention/cuda/masks.cuh"
#include "ops/pair_attention/cuda/preprocess.cuh"

namespace sidelong::pair {

using cuda::kQuad;

SIDELONG_DEVICE TileRange range_over_warp(const TileRange& own) {
  return {__reduce_min_sync(cuda::kFullWarp, own.first), __reduce_max_sync(cuda::kFullWarp, own.end),
          __reduce_min_sync(cuda::kFullWarp, own.first_masked), __reduce_max_sync(cuda::kFullWarp, own.few)};
}

// Also writes the mask's offsets. A warp takes a row.
template <class Addends, class Encoder>
struct WriteKeyAddends {
  static constexpr int kWarps = kPreprocessThreads / cuda::kWarpSize;

  AddendsArray<Addends> addends;
  float* offsets;
  TileRange* ranges;  // [batch][addends.rows]; may be null
  Encoder encoder;

  std::int64_t blocks(const Problem& p) const { return ceil_div(p.batch * addends.rows, kWarps); }

  SIDELONG_DEVICE void run(const Problem& p, unsigned block) const {
    const unsigned index = block * kWarps + threadIdx.x / cuda::kWarpSize;
    const int batch = static_cast<int>(index / addends.rows);
    const int row = static_cast<int>(index % addends.rows);
    if (batch >= p.batch) return;

    const float offset = find_mask_offset(p, batch, row);
    TileRange range{INT_MAX, 0, addends.tiles, 0};
    int left = 0;
    for_each_key(p, batch, row, addends.tiles * kTileTokens, [&](int key, float mask) {
      const float value = floor_finite(mask - offset);
      const int tile = key / kTileTokens;
      addends.tile(batch, 0, tile, row)[key % kTileTokens] = encoder.key(value);
      if (value != -kInfinity) range.first = min(range.first, tile), range.end = tile + 1;
      left += value >= kMaskLikeBias ? 1 : 0;
      if (value != 0 && (key < p.keys || !p.pair_bias)) range.first_masked = min(range.first_masked, tile);
    });
    left = __reduce_add_sync(cuda::kFullWarp, left);
    range.few = left > 0 && left < TileRange::kFewKeys ? 1 : 0;
    range = range_over_warp(range);
    if (threadIdx.x % cuda::kWarpSize != 0) return;
    if (row < p.rows) offsets[batch * p.rows + row] = offset;
    if (ranges != nullptr) ranges[index] = range;
  }
};

// A query that is not `inside` the problem sees no key.
SIDELONG_DEVICE float2 read_stats(const Tensor& stats, const float* at, bool inside) {
  if (!inside) return {-kInfinity, 0};
  return {at[0], stats.shape[4] > 1 ? at[stats.stride[4]] : 0};
}

// `dot` is dO . O, and `index` is the query's place in the gradient of the log-sum-exp.
template <class Encoder, class... Index>
SIDELONG_DEVICE auto encode_query(const Encoder& encoder, float2 stats, float dot, const Tensor& grad_lse,
                                  Index... index) {
  const bool sees = stats.x != -kInfinity;
  if (grad_lse && sees) dot -= *grad_lse.at<float>(index...);
  return encoder.query(sees ? stats : float2{}, sees ? dot : 0);
}

// With a gate, also writes g.out times sigmoid(gate) to `gated`, and the gate's gradient if it is wanted. A block takes
// a tile of one head in a few rows, so that enough loads are in flight, and a quad takes a query.
template <class T, class Addends, class Encoder>
struct WriteQueryAddends {
  static_assert(kPreprocessThreads == kTileTokens * kQuad);
  static constexpr int kRows = sizeof(T) == 2 ? 2 : 1;
  using Token = cuda::TypedRow<T, cuda::Access::kAligned>;

  Gradients g;
  AddendsArray<Addends> addends;
  Tensor gated;
  Encoder encoder;

  WriteQueryAddends(const Frame& frame, const AddendsArray<Addends>& to, const Encoder& encoding)
      : g(frame.gradients), addends(to), gated(frame.gradients.out), encoder(encoding) {
    g.out = frame.ungated_grad_out;
  }

  std::int64_t blocks(const Problem& p) const {
    return p.batch * ceil_div(addends.rows, kRows) * addends.tiles * addends.heads;
  }

  SIDELONG_DEVICE void run(const Problem& p, unsigned block) const {
    using cuda::kOctet;
    const unsigned row_groups = ceil_div(addends.rows, kRows);
    const unsigned head = block % addends.heads;
    const unsigned tile = block / addends.heads % addends.tiles;
    const unsigned row = block / addends.heads / addends.tiles % row_groups * kRows;
    const unsigned batch = block / addends.heads / addends.tiles / row_groups;
    const unsigned query = tile * kTileTokens + threadIdx.x / kQuad;
    const int rows = query < p.queries ? static_cast<int>(p.rows - row) : 0;
    const int own = static_cast<int>(threadIdx.x % kQuad);  // the row whose addends this lane writes
    const float2 stats = read_stats(p.stats, p.stats.at<float>(batch, row + own, head, query), own < min(rows, kRows));

    const auto token = [&](const Tensor& tensor, int r) {
      return Token{tensor.at<T>(batch, row, head, query) + r * tensor.stride[1], 1};
    };
    float deltas[kRows] = {};
#pragma unroll 1
    for (int channel = own * kOctet; channel < p.dim; channel += kQuad * kOctet) {
      cuda::Octet<T> out[kRows] = {}, grad[kRows] = {};
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (r < rows) token(p.out, r).load(out[r], channel), token(g.out, r).load(grad[r], channel);
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
#pragma unroll
        for (int i = 0; i < kOctet; ++i) deltas[r] += out[r][i] * grad[r][i];
      }
    }
    float delta = 0;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float sum = cuda::sum_across(deltas[r], kQuad);
      if (r == own) delta = sum;
    }
    if (own < kRows && row + own < addends.rows) {
      addends.tile(batch, head, tile, row + own)[threadIdx.x / kQuad] =
          encode_query(encoder, stats, delta, g.lse, batch, row + own, head, query);
    }
#pragma unroll 1
    for (int r = 0; p.gate && r < min(rows, kRows); ++r) {
#pragma unroll 1
      for (int channel = own * kOctet; channel < p.dim; channel += kQuad * kOctet) {
        cuda::Octet<T> out, grad, gate;
        token(p.out, r).load(out, channel), token(g.out, r).load(grad, channel), token(p.gate, r).load(gate, channel);
        cuda::Values grad_gated, grad_gate;
#pragma unroll
        for (int i = 0; i < kOctet; ++i) {
          grad_gated[i] = grad[i] * cuda::sigmoid(gate[i]);
          grad_gate[i] = out[i] * grad[i] * cuda::sigmoid(-gate[i]);
        }
        token(gated, r).store(grad_gated, channel);
        if (g.gate) token(g.gate, r).store(grad_gate, channel);
      }
    }
  }
};

}  // namespace sidelong::pair
