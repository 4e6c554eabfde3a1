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
// `first_masked`.
struct alignas(16) TileRange {
  int first;
  int end;
  int first_masked;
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

    float offset = 0;
    if (p.key_mask && p.key_mask.type != DataType::kBool) {
      float largest = -kInfinity;
      for_each_key(p, batch, row, [&](int /*key*/, float mask) { largest = fmaxf(largest, mask); });
      offset = mask_offset(cuda::max_across(largest, cuda::kWarpSize));
    }
    TileRange range{INT_MAX, 0, terms.tiles};
    for_each_key(p, batch, row, [&](int key, float mask) {
      const float value = floor_finite(mask - offset);
      const int tile = key / kTileTokens;
      terms.tile(batch, 0, tile, row)[key % kTileTokens] = encoder.key(value);
      if (value != -kInfinity) range.first = min(range.first, tile), range.end = tile + 1;
      if (value != 0) range.first_masked = min(range.first_masked, tile);
    });
    range = {__reduce_min_sync(cuda::kFullWarp, range.first), __reduce_max_sync(cuda::kFullWarp, range.end),
             __reduce_min_sync(cuda::kFullWarp, range.first_masked)};
    if (threadIdx.x % cuda::kWarpSize != 0) return;
    if (row < p.rows) offsets[batch * p.rows + row] = offset;
    if (ranges != nullptr) ranges[index] = range;
  }

 private:
  // Calls visit(key, its mask) for this lane's keys in all the tiles, with several loads in flight.
  template <class Visit>
  SIDELONG_DEVICE void for_each_key(const Problem& p, int batch, int row, Visit visit) const {
    constexpr int kInFlight = 8;
    const Strided& mask = p.key_mask;
    const int keys = row < p.rows ? static_cast<int>(p.keys) : 0;
    const int padded = terms.tiles * kTileTokens;
    for (int first = static_cast<int>(threadIdx.x % cuda::kWarpSize); first < padded;
         first += kInFlight * cuda::kWarpSize) {
      float values[kInFlight] = {};
      const auto read = [&]<class T>() {
        const T* line = mask.at<T>(batch, row < p.rows ? row : 0, 0);
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const T element = line[min(first + i * cuda::kWarpSize, static_cast<int>(p.keys) - 1) * mask.stride[4]];
          values[i] = static_cast<float>(element);
          if constexpr (sizeof(T) == 1) values[i] = element != 0 ? 0 : -kInfinity;
        }
      };
      if (mask && mask.type == DataType::kBool) read.template operator()<std::uint8_t>();
      if (mask) cuda::with_float_type(mask.type, read);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int key = first + i * cuda::kWarpSize;
        if (key < padded) visit(key, key < keys ? values[i] : -kInfinity);
      }
    }
  }
};

// With a gate, also writes g.out times sigmoid(gate) to `gated`, and the gate's gradient if it is wanted. A block takes
// a tile of one head, and a quad takes a query.
template <class T, class Terms, class Encoder>
struct QueryTermsJob {
  static_assert(kJobThreads == kTileTokens * kQuad);

  Gradients g;
  TermsArray<Terms> terms;
  Strided gated;
  Encoder encoder;

  std::int64_t blocks(const Problem& p) const { return p.batch * terms.rows * terms.tiles * terms.heads; }

  SIDELONG_DEVICE void run(const Problem& p, unsigned block) const {
    using cuda::kSlot;
    const unsigned head = block % terms.heads;
    const unsigned tile = block / terms.heads % terms.tiles;
    const unsigned row = block / terms.heads / terms.tiles % terms.rows;
    const unsigned batch = block / terms.heads / terms.tiles / terms.rows;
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
};

}  // namespace sidelong::pair
