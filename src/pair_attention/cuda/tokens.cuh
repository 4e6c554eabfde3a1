// The jobs that work token by token before the sweeps. They write what is constant along a line of the scores, in
// the form that a family's encoder gives it:
//
//   encoder.key(mask)                  for a key of a row
//   encoder.query(stats[2], delta)     for a query; all zeros for one that sees no key
#pragma once

#include <climits>

#include "cuda/fragment.cuh"
#include "cuda/slots.cuh"
#include "pair_attention/cuda/jobs.cuh"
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

// Of a row's tiles of keys: all the keys that are not hidden lie from `first` up to `end`, and the mask is zero before
// `first_masked`. Keys past the end count as masked only if there is no packed bias to hide them.
struct alignas(16) TileRange {
  int first;
  int end;
  int first_masked;
  int few;  // whether the mask leaves some keys, but fewer than kFewKeys

  static constexpr int kFewKeys = 16;

  SIDELONG_DEVICE TileRange over_warp() const {
    return {__reduce_min_sync(cuda::kFullWarp, first), __reduce_max_sync(cuda::kFullWarp, end),
            __reduce_min_sync(cuda::kFullWarp, first_masked), __reduce_max_sync(cuda::kFullWarp, few)};
  }
};

// Also writes the mask's offsets. A warp takes a row.
template <class Terms, class Encoder>
struct KeyTermsJob {
  static constexpr int kWarps = kJobThreads / cuda::kWarpSize;

  TermsArray<Terms> terms;
  float* offsets;
  TileRange* ranges;  // [batch][terms.rows]; may be null
  Encoder encoder;

  std::int64_t blocks(const Problem& p) const { return ceil_div(p.batch * terms.rows, kWarps); }

  SIDELONG_DEVICE void run(const Problem& p, unsigned block) const {
    const unsigned index = block * kWarps + threadIdx.x / cuda::kWarpSize;
    const int batch = static_cast<int>(index / terms.rows);
    const int row = static_cast<int>(index % terms.rows);
    if (batch >= p.batch) return;

    const float offset = find_mask_offset(p, batch, row);
    TileRange range{INT_MAX, 0, terms.tiles, 0};
    int left = 0;
    for_each_key(p, batch, row, terms.tiles * kTileTokens, [&](int key, float mask) {
      const float value = floor_finite(mask - offset);
      const int tile = key / kTileTokens;
      terms.tile(batch, 0, tile, row)[key % kTileTokens] = encoder.key(value);
      if (value != -kInfinity) range.first = min(range.first, tile), range.end = tile + 1;
      left += value >= kMaskLikeBias ? 1 : 0;
      if (value != 0 && (key < p.keys || !p.pair_bias)) range.first_masked = min(range.first_masked, tile);
    });
    left = __reduce_add_sync(cuda::kFullWarp, left);
    range.few = left > 0 && left < TileRange::kFewKeys ? 1 : 0;
    range = range.over_warp();
    if (threadIdx.x % cuda::kWarpSize != 0) return;
    if (row < p.rows) offsets[batch * p.rows + row] = offset;
    if (ranges != nullptr) ranges[index] = range;
  }
};

// A query that is not `inside` the problem sees no key.
SIDELONG_DEVICE float2 read_stats(const Strided& stats, const float* at, bool inside) {
  if (!inside) return {-kInfinity, 0};
  return {at[0], stats.shape[4] > 1 ? at[stats.stride[4]] : 0};
}

// `dot` is dO . O, and `index` is the query's place in the gradient of the log-sum-exp.
template <class Encoder, class... Index>
SIDELONG_DEVICE auto encode_query(const Encoder& encoder, float2 stats, float dot, const Strided& grad_lse,
                                  Index... index) {
  const bool sees = stats.x != -kInfinity;
  if (grad_lse && sees) dot -= *grad_lse.at<float>(index...);
  return encoder.query(sees ? stats : float2{}, sees ? dot : 0);
}

// With a gate, also writes g.out times sigmoid(gate) to `gated`, and the gate's gradient if it is wanted. A block takes
// a tile of one head in a few rows, so that enough loads are in flight, and a quad takes a query.
template <class T, class Terms, class Encoder>
struct QueryTermsJob {
  static_assert(kJobThreads == kTileTokens * kQuad);
  static constexpr int kRows = sizeof(T) == 2 ? 2 : 1;
  using Line = cuda::TypedLine<T, cuda::Access::kAligned>;

  Gradients g;
  TermsArray<Terms> terms;
  Strided gated;
  Encoder encoder;

  std::int64_t blocks(const Problem& p) const {
    return p.batch * ceil_div(terms.rows, kRows) * terms.tiles * terms.heads;
  }

  SIDELONG_DEVICE void run(const Problem& p, unsigned block) const {
    using cuda::kSlot;
    const unsigned row_groups = ceil_div(terms.rows, kRows);
    const unsigned head = block % terms.heads;
    const unsigned tile = block / terms.heads % terms.tiles;
    const unsigned row = block / terms.heads / terms.tiles % row_groups * kRows;
    const unsigned batch = block / terms.heads / terms.tiles / row_groups;
    const unsigned query = tile * kTileTokens + threadIdx.x / kQuad;
    const int rows = query < p.queries ? static_cast<int>(p.rows - row) : 0;
    const int own = static_cast<int>(threadIdx.x % kQuad);  // the row whose terms this lane writes
    const float2 stats = read_stats(p.stats, p.stats.at<float>(batch, row + own, head, query), own < min(rows, kRows));

    const auto line = [&](const Strided& tensor, int r) {
      return Line{tensor.at<T>(batch, row, head, query) + r * tensor.stride[1], 1};
    };
    float deltas[kRows] = {};
#pragma unroll 1
    for (int channel = own * kSlot; channel < p.dim; channel += kQuad * kSlot) {
      cuda::Slot<T> out[kRows] = {}, grad[kRows] = {};
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (r < rows) line(p.out, r).load(out[r], channel), line(g.out, r).load(grad[r], channel);
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
#pragma unroll
        for (int i = 0; i < kSlot; ++i) deltas[r] += out[r][i] * grad[r][i];
      }
    }
    float delta = 0;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float sum = cuda::sum_across(deltas[r], kQuad);
      if (r == own) delta = sum;
    }
    if (own < kRows && row + own < terms.rows) {
      terms.tile(batch, head, tile, row + own)[threadIdx.x / kQuad] =
          encode_query(encoder, stats, delta, g.lse, batch, row + own, head, query);
    }
#pragma unroll 1
    for (int r = 0; p.gate && r < min(rows, kRows); ++r) {
#pragma unroll 1
      for (int channel = own * kSlot; channel < p.dim; channel += kQuad * kSlot) {
        cuda::Slot<T> out, grad, gate;
        line(p.out, r).load(out, channel), line(g.out, r).load(grad, channel), line(p.gate, r).load(gate, channel);
        cuda::Values grad_gated, grad_gate;
#pragma unroll
        for (int i = 0; i < kSlot; ++i) {
          grad_gated[i] = grad[i] * cuda::sigmoid(gate[i]);
          grad_gate[i] = out[i] * grad[i] * cuda::sigmoid(-gate[i]);
        }
        line(gated, r).store(grad_gated, channel);
        if (g.gate) line(g.gate, r).store(grad_gate, channel);
      }
    }
  }
};

}  // namespace sidelong::pair
