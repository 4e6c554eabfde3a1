// A warp's two products with a tile of 32 streamed tokens in shared memory, in each arithmetic.
//
// Tensor cores truncate their sums. So that this does not add up, Arithmetic::kSplit sums the two small products apart
// from the large one, and starts from zero for every tile.
#pragma once

#include "cuda/ampere.cuh"
#include "cuda/fragment.cuh"
#include "pair_attention/sm80/config.h"

namespace sidelong::pair::sm80 {

using namespace cuda::ampere;  // NOLINT(google-build-using-namespace)
using cuda::kQuad, cuda::kWarpSize, cuda::side_of;

inline constexpr int kLaneScores = kStepScores / kWarpSize;
using Scores = float[kLaneScores];

SIDELONG_DEVICE int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }

// Where a lane points load_matrices in 16 rows of 32 bytes, to take the matrices down and then across, or across first.
SIDELONG_DEVICE int down_first(int pitch) { return lane() % 16 * pitch + lane() / 16 * kChunk; }
SIDELONG_DEVICE int across_first(int pitch) { return (lane() % 8 + lane() / 16 * 8) * pitch + lane() / 8 % 2 * kChunk; }

template <Arithmetic A, int Dim>
struct Products {
  static constexpr bool kFloat = A >= Arithmetic::kTf32;
  using T = std::conditional_t<kFloat, float, std::conditional_t<A == Arithmetic::kHalf, cuda::Half, cuda::BFloat16>>;
  static constexpr int kTokenBytes = Dim * sizeof(T);
  static constexpr int kPitch = kTokenBytes + kPadding;
  static constexpr int kTileBytes = kStepTokens * kPitch;
  static constexpr int kFragments = kTokenBytes / (2 * kChunk);

  // 16 tokens x Dim. In float32, a lane has four adjacent channels of each 16: elements 0, 4, 1, 5 of each eight for
  // its upper token, and 2, 6, 3, 7 for its lower.
  using Features = cuda::Features<Dim>;

  // A warp's 16 tokens of a tensor, as a left operand. Those past its ends are zero.
  template <bool Holds>
  class Owned {
   public:
    SIDELONG_DEVICE void open(const Strided& tensor, int batch, int row, int head, int first_token) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int token = first_token + cuda::token_of(lane(), side);
        words_[side] = reinterpret_cast<const std::uint32_t*>(tensor.at<T>(batch, row, head, token)) + lane() % kQuad;
        chunks_[side] = token < tensor.shape[3] ? static_cast<int>(tensor.shape[4] * sizeof(T) / kChunk) : 0;
      }
      if constexpr (Holds) {
#pragma unroll
        for (int f = 0; f < kFragments; ++f) read(held_[f], f);
      }
    }

    SIDELONG_DEVICE void get(Fragment& x, int f) const {
      if constexpr (Holds) {
#pragma unroll
        for (int i = 0; i < 4; ++i) x[i] = held_[f][i];
      } else {
        read(x, f);
      }
    }

   private:
    SIDELONG_DEVICE void read(Fragment& x, int f) const {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int chunk = 2 * f + i / 2;
        x[i] = chunk < chunks_[i % 2] ? words_[i % 2][chunk * kQuad] : 0;
        if (A == Arithmetic::kTf32) x[i] = round_to_tf32(x[i]);
      }
    }

    const std::uint32_t* words_[2];
    int chunks_[2];
    Fragment held_[Holds ? kFragments : 1];
  };

  // scores = owned tile^T. With Swapped, each has the bits that it has when the two trade places.
  template <bool Swapped, class Left>
  SIDELONG_DEVICE static void dot(Scores& scores, const Left& owned, const std::byte* tile) {
    Scores small = {};
#pragma unroll
    for (float& score : scores) score = 0;
    tile += across_first(kPitch);
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      Fragment a, a_low;
      owned.get(a, f);
      if constexpr (A == Arithmetic::kSplit) split(a, a_low);
#pragma unroll
      for (int first = 0; first < kStepTokens; first += 16) {
        Fragment b;
        load_matrices<false>(b, tile + first * kPitch + f * 2 * kChunk);
        multiply<Swapped>(scores + first / 2, small + first / 2, a, a_low, b[0], b[1]);
        multiply<Swapped>(scores + first / 2 + 4, small + first / 2 + 4, a, a_low, b[2], b[3]);
      }
    }
    if constexpr (A == Arithmetic::kSplit) {
#pragma unroll
      for (int i = 0; i < kLaneScores; ++i) scores[i] += small[i];
    }
  }

  // sums += weights tile
  SIDELONG_DEVICE static void add_weighted(Features& sums, const Scores& weights, const std::byte* tile) {
    if constexpr (kFloat) {
      add_weighted_floats(sums, weights, tile);
    } else {
      tile += down_first(kPitch);
#pragma unroll
      for (int first = 0; first < kStepTokens; first += 16) {
        Fragment a;
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] = cuda::pack<T>(weights[first / 2 + 2 * i], weights[first / 2 + 2 * i + 1]);
#pragma unroll
        for (int channel = 0; channel < Dim; channel += 16) {
          Fragment b;
          load_matrices<true>(b, tile + first * kPitch + channel * sizeof(T));
          multiply_add<T>(sums + channel / 2, a, b[0], b[1]);
          multiply_add<T>(sums + channel / 2 + 4, a, b[2], b[3]);
        }
      }
    }
  }

  // A warp's 16 tokens of a tensor, as Features. What lies past its ends is read as zero and not written.
  class FloatTile {
   public:
    SIDELONG_DEVICE FloatTile(const Strided& tensor, int batch, int row, int head, int group_token) {
      const int channel = lane() % kQuad * 4;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int token = group_token + cuda::token_of(cuda::group_thread(), side);
        data_[side] = tensor.at<float>(batch, row, head, token) + channel;
        channels_[side] = token < tensor.shape[3] ? static_cast<int>(tensor.shape[4]) - channel : 0;
      }
    }

    SIDELONG_DEVICE void load(Features& x) const {
#pragma unroll
      for (int i = 0; i < Dim / 8; ++i) {
        const int c = i / 2 * 16;
        const float4 v = c < channels_[i % 2] ? *reinterpret_cast<const float4*>(data_[i % 2] + c) : float4{};
        float* to = x + c / 2 + i % 2 * 2;
        to[0] = v.x, to[4] = v.y, to[1] = v.z, to[5] = v.w;
      }
    }

    SIDELONG_DEVICE void store(const Features& x, float upper_factor, float lower_factor) const {
#pragma unroll
      for (int i = 0; i < Dim / 8; ++i) {
        const int c = i / 2 * 16;
        const float* from = x + c / 2 + i % 2 * 2;
        const float by = i % 2 == 0 ? upper_factor : lower_factor;
        if (c >= channels_[i % 2]) continue;
        *reinterpret_cast<float4*>(data_[i % 2] + c) = {from[0] * by, from[4] * by, from[1] * by, from[5] * by};
      }
    }

   private:
    float* data_[2];
    int channels_[2];
  };

  using GlobalTile = std::conditional_t<kFloat, FloatTile, cuda::GlobalTile<T, Dim>>;

 private:
  SIDELONG_DEVICE static void split(Fragment& x, Fragment& low) {
#pragma unroll
    for (int i = 0; i < 4; ++i) split_tf32(x[i], x[i], low[i]);
  }

  template <bool Swapped>
  SIDELONG_DEVICE static void multiply(float* large, float* small, const Fragment& a, const Fragment& a_low,
                                       std::uint32_t b0, std::uint32_t b1) {
    if constexpr (A == Arithmetic::kSplit) {
      std::uint32_t low0, low1;
      split_tf32(b0, b0, low0);
      split_tf32(b1, b1, low1);
      if (Swapped) multiply_add<T>(small, a, low0, low1);
      multiply_add<T>(small, a_low, b0, b1);
      if (!Swapped) multiply_add<T>(small, a, low0, low1);
    }
    multiply_add<T>(large, a, b0, b1);
  }

  // A lane's two adjacent scores stand for the tokens i and i + 4 of a TF32 product, and one load of two adjacent
  // channels serves two products.
  SIDELONG_DEVICE static void add_weighted_floats(Features& sums, const Scores& weights, const std::byte* tile) {
    constexpr int kParts = kStepTokens / 8;
    Fragment a[kParts], a_low[kParts];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        a[part][i] = __float_as_uint(weights[4 * part + i / 2 + i % 2 * 2]);
        if (A == Arithmetic::kTf32) a[part][i] = round_to_tf32(a[part][i]);
      }
      if constexpr (A == Arithmetic::kSplit) split(a[part], a_low[part]);
    }
    tile += lane() % kQuad * 2 * kPitch + lane() / kQuad * sizeof(uint2);
#pragma unroll
    for (int channel = 0; channel < Dim; channel += 16) {
      float apart[8] = {};
      float small[8] = {};
      float* large = A == Arithmetic::kSplit ? apart : sums + channel / 2;
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const std::byte* at = tile + part * 8 * kPitch + channel * sizeof(T);
        const uint2 even = *reinterpret_cast<const uint2*>(at);
        const uint2 odd = *reinterpret_cast<const uint2*>(at + kPitch);
        multiply<false>(large, small, a[part], a_low[part], even.x, odd.x);
        multiply<false>(large + 4, small + 4, a[part], a_low[part], even.y, odd.y);
      }
      if constexpr (A == Arithmetic::kSplit) {
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[channel / 2 + i] += apart[i] + small[i];
      }
    }
  }
};

}  // namespace sidelong::pair::sm80
