// The pair bias on its way into the kernels, and its gradient on the way out. A block takes a tile.
#pragma once

#include "ops/pair_attention/sm90/parameters.cuh"

namespace sidelong::pair::sm90 {

using cuda::column_of, cuda::kGroupThreads, cuda::side_of, cuda::token_of;

using SharedTile = float[kTileTokens][kTileTokens + 1];  // [query][key], padded against bank conflicts

// A tile of a [batch, 1, heads, queries, keys] tensor, by its position in the PackedBias of a kernel that owns queries.
struct BiasTile {
  static constexpr int kThreadElements = kTileScores / kPreprocessThreads;

  const Tensor& tensor;
  unsigned query_tiles, key_tiles, query_tile, key_tile, plane;
  int queries, keys;  // how many of each are inside the tensor

  SIDELONG_DEVICE BiasTile(const Tensor& whole, std::int64_t all_queries, std::int64_t all_keys, unsigned position)
      : tensor(whole),
        query_tiles(ceil_div(all_queries, kTileTokens)),
        key_tiles(ceil_div(all_keys, kTileTokens)),
        query_tile(position % query_tiles),
        key_tile(position / query_tiles % key_tiles),
        plane(position / query_tiles / key_tiles),
        queries(static_cast<int>(all_queries - query_tile * kTileTokens)),
        keys(static_cast<int>(all_keys - key_tile * kTileTokens)) {}

  SIDELONG_DEVICE std::int64_t line_start(int query) const {
    return plane_offset(tensor, plane) + (query_tile * kTileTokens + query) * tensor.stride[3];
  }

  // Calls visit(i, whether it is inside, the element, its place in `values`) for this thread's elements. Neighbouring
  // threads go along the axis with the shorter stride.
  template <class T, class Visit>
  SIDELONG_DEVICE void for_each_element(SharedTile& values, Visit visit) const {
    constexpr int kStep = kPreprocessThreads / kTileTokens;
    const bool along_keys = tensor.stride[4] <= tensor.stride[3];
    const int fast = static_cast<int>(threadIdx.x % kTileTokens);
    const int slow = static_cast<int>(threadIdx.x / kTileTokens);
    const int query = along_keys ? slow : fast;
    const int key = along_keys ? fast : slow;
    const int inside = fast < (along_keys ? keys : queries) ? (along_keys ? queries : keys) - slow : 0;
    T* element = static_cast<T*>(tensor.data) + line_start(query) + (key_tile * kTileTokens + key) * tensor.stride[4];
    const std::int64_t stride = kStep * tensor.stride[along_keys ? 3 : 4];
    const int shared_stride = kStep * (along_keys ? kTileTokens + 1 : 1);
#pragma unroll
    for (int i = 0; i < kThreadElements; ++i, element += stride) {
      visit(i, i * kStep < inside, *element, (&values[query][key])[i * shared_stride]);
    }
  }
};

// A part of the preprocess kernel. It finds the bias's offsets, and writes it less them for the kernels that own
// queries and for the one that owns keys. Either may have no data, and the first hides the keys past the end. Also
// zeroes the sums of its gradient.
struct PackBias {
  float* offsets = nullptr;
  PackedBias for_queries = {};
  PackedBias for_keys = {};
  float* sums = nullptr;
  int copies = 0;

  static std::int64_t blocks(const Problem& p) { return p.bias_planes() * tiles_of(p.queries) * tiles_of(p.keys); }

  SIDELONG_DEVICE void run(const Problem& p, unsigned block) const {
    __shared__ SharedTile values;
    const BiasTile tile(p.pair_bias, p.queries, p.keys, block);
    bool large = false;
    cuda::with_float_type(p.pair_bias.type, [&]<class T>() {
      T read[BiasTile::kThreadElements];  // so that all the loads are in flight together
      tile.for_each_element<T>(values,
                               [&](int i, bool inside, T& element, float&) { read[i] = inside ? element : T{}; });
      tile.for_each_element<T>(values, [&](int i, bool, T&, float& value) {
        value = static_cast<float>(read[i]);
        large |= fabsf(static_cast<float>(read[i])) > kLargeBias;
      });
    });
    float* tile_offsets = offsets + tile.plane * p.queries + tile.query_tile * kTileTokens;
    const int lines = min(tile.queries, kTileTokens);
    if (tile.key_tile == 0 && threadIdx.x < lines) tile_offsets[threadIdx.x] = 0;
    if (__syncthreads_or(large) != 0) {
      const unsigned lane = threadIdx.x % cuda::kWarpSize;
      for (unsigned query = threadIdx.x / cuda::kWarpSize; query < lines;
           query += kPreprocessThreads / cuda::kWarpSize) {
        const float offset = find_bias_offset(p, tile.line_start(query));
        if (tile.key_tile == 0 && lane == 0) tile_offsets[query] = offset;
        for (unsigned key = lane; key < min(tile.keys, kTileTokens); key += cuda::kWarpSize) {
          // float16 has no room for the bounds, and no values large enough to need them.
          const float value = values[query][key] - offset;
          values[query][key] = p.pair_bias.type == DataType::kFloat16 ? value : bound_bias(value);
        }
      }
      __syncthreads();
    }
    write<false>(values, tile.keys, p.pair_bias.type, for_queries, block);
    write<true>(values, tile.keys, p.pair_bias.type, for_keys,
                (tile.plane * tile.query_tiles + tile.query_tile) * tile.key_tiles + tile.key_tile);

    const std::int64_t tiles = p.bias_planes() * tile.query_tiles * tile.key_tiles;
    for (int copy = 0; copy < copies; ++copy) {
      auto* vectors = reinterpret_cast<float4*>(sums + (copy * tiles + block) * kTileScores);
      for (unsigned v = threadIdx.x; v < kTileScores / 4; v += kPreprocessThreads) vectors[v] = {};
    }
  }

 private:
  template <bool OwnsKeys>
  static SIDELONG_DEVICE void write(const SharedTile& values, int keys, DataType type, const PackedBias& packed,
                                    std::int64_t position) {
    if (packed.data == nullptr) return;
    auto* vectors = reinterpret_cast<uint4*>(packed.data + position * packed.tile_bytes);
    for (int v = static_cast<int>(threadIdx.x); v < packed.tile_bytes / 16; v += kPreprocessThreads) {
      const int owned = token_of(v % kGroupThreads, 0);
      const int streamed = column_of(v % kGroupThreads, v / kGroupThreads * 4);
      const auto element = [&](int i) {
        const int down = owned + token_of(0, side_of(i));
        const int across = streamed + column_of(0, i);
        return OwnsKeys ? values[across][down] : across < keys ? values[down][across] : -kInfinity;
      };
      const auto word = [&](int i) {
        if (type == DataType::kFloat32) return __float_as_uint(element(i) * kLog2e);
        const float low = element(i);
        const float high = element(i + cuda::kThreadScores / 2);
        return type == DataType::kFloat16 ? cuda::pack<cuda::Half>(low, high) : cuda::pack<cuda::BFloat16>(low, high);
      };
      vectors[v] = {word(0), word(1), word(2), word(3)};
    }
  }
};

// Adds up the copies of Buffers::bias_sums, in order, into the caller's layout and type.
void unpack_bias_gradient(const float* sums, int copies, const Tensor& gradient, const cuda::Queue& queue);

}  // namespace sidelong::pair::sm90
