#include "pair_attention/sm90/bias.cuh"

#include "cuda/runtime.cuh"

namespace sidelong::pair::sm90 {
namespace {

using cuda::column_of, cuda::side_of, cuda::token_of;
using cuda::kGroupThreads, cuda::kTileTokens;

constexpr int kThreads = 512;

// The tile of a [batch, 1, heads, queries, keys] tensor that a block takes.
struct BlockTile {
  unsigned query_tiles, key_tiles, query_tile, key_tile, plane;
  std::int64_t start;  // the offset of its first element
  int queries, keys;   // how many of each are inside the tensor

  SIDELONG_DEVICE BlockTile(const Strided& tensor, std::int64_t all_queries, std::int64_t all_keys)
      : query_tiles(ceil_div(all_queries, kTileTokens)),
        key_tiles(ceil_div(all_keys, kTileTokens)),
        query_tile(blockIdx.x % query_tiles),
        key_tile(blockIdx.x / query_tiles % key_tiles),
        plane(blockIdx.x / query_tiles / key_tiles),
        start(tensor.offset(plane / static_cast<unsigned>(tensor.shape[2]), 0,
                            plane % static_cast<unsigned>(tensor.shape[2]), query_tile * kTileTokens,
                            key_tile * kTileTokens)),
        queries(static_cast<int>(all_queries - query_tile * kTileTokens)),
        keys(static_cast<int>(all_keys - key_tile * kTileTokens)) {}
};

using SharedTile = float[kTileTokens][kTileTokens + 1];  // [query][key], padded against bank conflicts

template <bool OwnsKeys>
SIDELONG_DEVICE void write_packed(const SharedTile& values, DataType type, const PackedBias& packed,
                                  std::int64_t position) {
  if (packed.data == nullptr) return;
  auto* vectors = reinterpret_cast<uint4*>(packed.data + position * packed.tile_bytes);
  for (int v = static_cast<int>(threadIdx.x); v < packed.tile_bytes / 16; v += kThreads) {
    const auto element = [&, thread = v % kGroupThreads](int i) {
      const int owned = token_of(thread, side_of(i));
      const int streamed = column_of(thread, i);
      return OwnsKeys ? values[streamed][owned] : values[owned][streamed];
    };
    const auto word = [&](int w) {
      const int i = v / kGroupThreads * 4 + w;
      if (type == DataType::kFloat32) return __float_as_uint(element(i) * kLog2e);
      const float low = element(i);
      const float high = element(i + cuda::kThreadScores / 2);
      return type == DataType::kFloat16 ? cuda::pack<cuda::Half>(low, high) : cuda::pack<cuda::BFloat16>(low, high);
    };
    vectors[v] = {word(0), word(1), word(2), word(3)};
  }
}

__global__ void pack_kernel(const __grid_constant__ Problem p, const float* offsets, const PackedBias for_queries,
                            const PackedBias for_keys) {
  __shared__ SharedTile values;
  const Strided& bias = p.pair_bias;
  const BlockTile tile(bias, p.queries, p.keys);
  offsets += tile.plane * p.queries + tile.query_tile * kTileTokens;
#pragma unroll
  for (int first = 0; first < kTileScores; first += kThreads) {
    const int query = (first + static_cast<int>(threadIdx.x)) / kTileTokens;
    const int key = static_cast<int>(threadIdx.x % kTileTokens);
    const bool inside = query < tile.queries && key < tile.keys;
    values[query][key] =
        inside ? floor_finite(cuda::load(bias, tile.start + bias.offset(0, 0, 0, query, key)) - offsets[query]) : 0;
  }
  __syncthreads();
  write_packed<false>(values, bias.type, for_queries, blockIdx.x);
  write_packed<true>(values, bias.type, for_keys,
                     (std::int64_t{tile.plane} * tile.query_tiles + tile.query_tile) * tile.key_tiles + tile.key_tile);
}

__global__ void unpack_kernel(const float* sums, int slabs, const __grid_constant__ Strided gradient) {
  __shared__ SharedTile values;
  for (int v = static_cast<int>(threadIdx.x); v < kTileScores / 4; v += kThreads) {
    float total[4] = {};
    for (std::int64_t slab = 0; slab < slabs; ++slab) {
      const float4 part = reinterpret_cast<const float4*>(sums + (slab * gridDim.x + blockIdx.x) * kTileScores)[v];
      total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
    }
    const int thread = v % kGroupThreads;
    for (int w = 0; w < 4; ++w) {
      const int i = v / kGroupThreads * 4 + w;
      values[token_of(thread, side_of(i))][column_of(thread, i)] = total[w];
    }
  }
  __syncthreads();
  const BlockTile tile(gradient, gradient.shape[3], gradient.shape[4]);
  for (int i = static_cast<int>(threadIdx.x); i < kTileScores; i += kThreads) {
    const int query = i / kTileTokens;
    const int key = i % kTileTokens;
    if (query < tile.queries && key < tile.keys) {
      cuda::store(gradient, tile.start + gradient.offset(0, 0, 0, query, key), values[query][key]);
    }
  }
}

cuda::Grid tile_grid(std::int64_t planes, std::int64_t queries, std::int64_t keys) {
  return {planes * ceil_div(queries, kTileTokens) * ceil_div(keys, kTileTokens), kThreads};
}

}  // namespace

void pack_bias(const Problem& problem, const Offsets& offsets, const PackedBias& for_queries,
               const PackedBias& for_keys, const cuda::Queue& queue) {
  find_bias_offsets(problem, offsets, queue);
  cuda::launch(pack_kernel, tile_grid(problem.bias_planes(), problem.queries, problem.keys), queue, problem,
               offsets.bias, for_queries, for_keys);
}

void unpack_bias_gradient(const float* sums, int slabs, const Strided& gradient, const cuda::Queue& queue) {
  const auto& shape = gradient.shape;
  cuda::launch(unpack_kernel, tile_grid(shape[0] * shape[2], shape[3], shape[4]), queue, sums, slabs, gradient);
}

}  // namespace sidelong::pair::sm90
