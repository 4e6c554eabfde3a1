// A warp's two products with a tile of 32 streamed tokens in shared memory, in each arithmetic.
//
// Tensor cores truncate their sums. So that this does not add up, Arithmetic::kSplit sums the two small products apart
// from the large one, and starts from zero for every tile.
#pragma once

#include "cuda/arch/mma.cuh"
#include "cuda/arch/shared_memory.cuh"
#include "cuda/fragment.cuh"
#include "ops/pair_attention/sm80/config.h"

namespace sidelong::pair::sm80 {

using cuda::Fragment, cuda::kChunk, cuda::load_matrices, cuda::multiply_add, cuda::round_to_tf32, cuda::shared_address,
    cuda::split_tf32, cuda::transpose_matrix;
using cuda::kQuad, cuda::kWarpSize, cuda::lane, cuda::side_of;

inline constexpr int kLaneScores = kStepScores / kWarpSize;
using Scores = float[kLaneScores];

// Where a lane points load_matrices in 16 rows of 32 bytes, to take the matrices down and then across, or across first.
SIDELONG_DEVICE int down_first(int pitch) { return lane() % 16 * pitch + lane() / 16 * kChunk; }
SIDELONG_DEVICE int across_first(int pitch) { return (lane() % 8 + lane() / 16 * 8) * pitch + lane() / 8 % 2 * kChunk; }

// Of the elements of type T in some 32-bit words, without unpacking them. It may be NaN if one is huge or NaN.
//
// bfloat16 magnitudes are in the same order when their bits are read as float16, whose maximum takes absolute values
// for free.
template <class T>
class LargestMagnitude {
 public:
  SIDELONG_DEVICE void add(const std::uint32_t& word) {
    if constexpr (std::is_same_v<T, float>) {
      largest_ = fmaxf(largest_, fabsf(__uint_as_float(word)));
    } else {
      largest_ = __hmax2_nan(largest_, __habs2(reinterpret_cast<const __half2&>(word)));
    }
  }

  SIDELONG_DEVICE float value() const {
    if constexpr (std::is_same_v<T, float>) {
      return largest_;
    } else {
      const __half bits = __hmax_nan(largest_.x, largest_.y);
      return static_cast<float>(reinterpret_cast<const T&>(bits));
    }
  }

 private:
  std::conditional_t<std::is_same_v<T, float>, float, __half2> largest_{};
};

template <Arithmetic A, int Dim>
struct Products {
  static constexpr bool kFloat = A >= Arithmetic::kTf32;
  using T = std::conditional_t<kFloat, float, std::conditional_t<A == Arithmetic::kHalf, cuda::Half, cuda::BFloat16>>;
  static constexpr int kDim = Dim;
  static constexpr bool kSplit = A == Arithmetic::kSplit;
  static constexpr int kTokenBytes = Dim * sizeof(T);
  static constexpr int kPitch = token_pitch(Dim, element_bytes(A));
  static constexpr int kTileBytes = kStepTokens * kPitch;
  static constexpr int kFragments = kTokenBytes / (2 * kChunk);

  // 16 tokens x Dim. In float32 it is transposed: of each 16 channels a lane has two adjacent ones, for the four tokens
  // that it has as columns.
  using Features = cuda::Features<Dim>;

  // Multiplies each token by the factor that its quad has for it. The whole warp must call it.
  SIDELONG_DEVICE static void scale(Features& x, float upper, float lower) {
    float factors[4] = {upper, upper, lower, lower};
    if constexpr (kFloat) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        factors[i] = __shfl_sync(cuda::kFullWarp, factors[i], cuda::column_of(lane(), i % 2) * kQuad);
    }
#pragma unroll
    for (int i = 0; i < Dim / 2; ++i) x[i] *= factors[kFloat ? i / 4 % 2 * 2 + i % 2 : i % 4];
  }

  // Bit t says whether the warp's token t holds a NaN. For float32 only. The whole warp must call it.
  SIDELONG_DEVICE static unsigned tokens_with_nan(const Features& x) {
    unsigned tokens = 0;
#pragma unroll
    for (int i = 0; i < Dim / 2; ++i) tokens |= (isnan(x[i]) ? 1 : 0) << cuda::column_of(0, i / 4 % 2 * 4 + i % 2);
    return __reduce_or_sync(cuda::kFullWarp, tokens << cuda::column_of(lane(), 0));
  }

  // A warp's 16 tokens of a tensor, as a left operand. Those past its ends are zero.
  template <bool Holds>
  class Owned {
   public:
    SIDELONG_DEVICE void open(const Tensor& tensor, int batch, int row, int head, int first_token) {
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

  // scores += owned tile^T. With Swapped, each has the bits that it has when the two trade places.
  template <bool Swapped, class Left>
  SIDELONG_DEVICE static void add_dot(Scores& scores, const Left& owned, const std::byte* tile) {
    Scores small = {};
    tile += across_first(kPitch);
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      Fragment a, a_low;
      owned.get(a, f);
      if constexpr (A == Arithmetic::kSplit) split(a, a_low);
#pragma unroll
      for (int first = 0; first < kStepTokens; first += 16) {
        Fragment b;
        load_matrices<false>(b, shared_address(tile + first * kPitch + f * 2 * kChunk));
        multiply<Swapped>(scores + first / 2, small + first / 2, a, a_low, b[0], b[1]);
        multiply<Swapped>(scores + first / 2 + 4, small + first / 2 + 4, a, a_low, b[2], b[3]);
      }
    }
    if constexpr (A == Arithmetic::kSplit) {
#pragma unroll
      for (int i = 0; i < kLaneScores; ++i) scores[i] += small[i];
    }
  }

  // Scores as an operand.
  struct Weights {
    std::uint32_t words[kFloat ? kLaneScores : kLaneScores / 2];
  };

  SIDELONG_DEVICE static Weights round(const Scores& x) {
    Weights weights;
#pragma unroll
    for (int i = 0; i < (kFloat ? kLaneScores : kLaneScores / 2); ++i) {
      if constexpr (kFloat) {
        weights.words[i] = A == Arithmetic::kTf32 ? round_to_tf32(__float_as_uint(x[i])) : __float_as_uint(x[i]);
      } else {
        weights.words[i] = cuda::pack<T>(x[2 * i], x[2 * i + 1]);
      }
    }
    return weights;
  }

  // sums += weights tile
  SIDELONG_DEVICE static void add_weighted(Features& sums, const Weights& weights, const std::byte* tile) {
    if constexpr (kFloat) {
      add_weighted_floats(sums, weights.words, tile);
    } else {
      tile += down_first(kPitch);
#pragma unroll
      for (int first = 0; first < kStepTokens; first += 16) {
        const std::uint32_t* words = weights.words + first / 4;
        const Fragment a = {words[0], words[1], words[2], words[3]};
#pragma unroll
        for (int channel = 0; channel < Dim; channel += 16) {
          Fragment b;
          load_matrices<true>(b, shared_address(tile + first * kPitch + channel * sizeof(T)));
          multiply_add<T>(sums + channel / 2, a, b[0], b[1]);
          multiply_add<T>(sums + channel / 2 + 4, a, b[2], b[3]);
        }
      }
    }
  }

  // A warp's 16 tokens of a tensor, as Features. What lies past its ends is read as zero and not written.
  class FloatTile {
   public:
    SIDELONG_DEVICE FloatTile(const Tensor& tensor, int batch, int row, int head, int group_token) {
      const int token = group_token + cuda::group_thread() / kWarpSize * kWarpTokens + cuda::column_of(lane(), 0);
      const int channel = lane() / kQuad * 2;
      data_ = tensor.at<float>(batch, row, head, token) + channel;
      stride_ = tensor.stride[3];
      tokens_ = static_cast<int>(tensor.shape[3]) - token;
      channels_ = static_cast<int>(tensor.shape[4]) - channel;
    }

    SIDELONG_DEVICE void load(Features& x) const {
      for_each_pair([&](int i, const float2* at, bool inside) {
        const float2 pair = inside ? *at : float2{};
        x[i] = pair.x, x[i + 2] = pair.y;
      });
    }

    SIDELONG_DEVICE void store(Features& x, float upper_factor, float lower_factor) const {
      scale(x, upper_factor, lower_factor);
      for_each_pair([&](int i, float2* at, bool inside) {
        if (inside) *at = {x[i], x[i + 2]};
      });
    }

   private:
    template <class Visit>
    SIDELONG_DEVICE void for_each_pair(Visit visit) const {
#pragma unroll
      for (int pair = 0; pair < Dim / 4; ++pair) {
        const int i = pair / 2 * 4 + pair % 2;
        const int token = cuda::column_of(0, i % 8);
        const int channel = i / 8 * 16;
        visit(i, reinterpret_cast<float2*>(data_ + token * stride_ + channel), token < tokens_ && channel < channels_);
      }
    }

    float* data_;
    std::int64_t stride_;
    int tokens_;
    int channels_;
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

  // As tile^T weights^T, for which every operand is already in the registers that the instruction wants. A lane's two
  // adjacent scores stand for its tokens i and i + 4, and two adjacent channels for its rows i and i + 8.
  SIDELONG_DEVICE static void add_weighted_floats(Features& sums, const std::uint32_t* b, const std::byte* tile) {
    tile += lane() % kQuad * 2 * kPitch + lane() / kQuad * sizeof(uint2);
#pragma unroll
    for (int channel = 0; channel < Dim; channel += 16) {
      float apart[8] = {};
      float small[8] = {};
      float* large = A == Arithmetic::kSplit ? apart : sums + channel / 2;
#pragma unroll
      for (int i = 0; i < kLaneScores; i += 4) {
        const std::byte* at = tile + 2 * i * kPitch + channel * sizeof(T);
        const uint2 even = *reinterpret_cast<const uint2*>(at);
        const uint2 odd = *reinterpret_cast<const uint2*>(at + kPitch);
        Fragment a = {even.x, even.y, odd.x, odd.y}, a_low;
        if constexpr (A == Arithmetic::kSplit) split(a, a_low);
        multiply<false>(large, small, a, a_low, b[i], b[i + 1]);
        multiply<false>(large + 4, small + 4, a, a_low, b[i + 2], b[i + 3]);
      }
      if constexpr (A == Arithmetic::kSplit) {
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[channel / 2 + i] += apart[i] + small[i];
      }
    }
  }
};

}  // namespace sidelong::pair::sm80
