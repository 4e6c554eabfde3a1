// How the registers of four warps, a warpgroup, hold a tile of 64 tokens: 16 to each, for mma.sync as for wgmma.
//
// A thread has parts of two tokens, eight apart: its upper and its lower. The four threads of a quad share
// these two, and each has two adjacent columns in every eight.
#pragma once

#include "cuda/numeric.cuh"

namespace sidelong::cuda {

inline constexpr int kQuad = 4;
inline constexpr int kThreadScores = kTileTokens * kTileTokens / kGroupThreads;

using Scores = float[kThreadScores];               // 64 x 64
using Weights = std::uint32_t[kThreadScores / 2];  // the same, rounded to 16 bits
template <int Dim>
using Features = float[Dim / 2];  // 64 x Dim

SIDELONG_DEVICE int group_thread() { return static_cast<int>(threadIdx.x % kGroupThreads); }

// Of element i of a thread's array: its side (0 upper, 1 lower), its token and its column.
SIDELONG_DEVICE constexpr int side_of(int i) { return i / 2 % 2; }
SIDELONG_DEVICE int token_of(int thread, int side) { return thread / 32 * 16 + thread % 32 / kQuad + 8 * side; }
SIDELONG_DEVICE int column_of(int thread, int i) { return i / 4 * 8 + thread % kQuad * 2 + i % 2; }

template <class T>
SIDELONG_DEVICE void round_to_weights(Weights& weights, const Scores& scores) {
#pragma unroll
  for (int i = 0; i < kThreadScores / 2; ++i) weights[i] = pack<T>(scores[2 * i], scores[2 * i + 1]);
}

// Word j of lane i becomes word i of lane j, within each quad.
SIDELONG_DEVICE uint4 transpose_in_quad(uint4 words) {
  const auto exchange = [](std::uint32_t& first, std::uint32_t& second, int distance) {
    const bool later = (threadIdx.x & distance) != 0;
    const std::uint32_t received = __shfl_xor_sync(kFullWarp, later ? first : second, distance);
    first = later ? received : first;
    second = later ? second : received;
  };
  exchange(words.x, words.y, 1);
  exchange(words.z, words.w, 1);
  exchange(words.x, words.z, 2);
  exchange(words.y, words.w, 2);
  return words;
}

// One thread's share of a tile of a 16-bit [batch, rows, heads, tokens, channels] tensor, moved in 16-byte
// vectors. What lies past the tensor's ends is read as zero and not written.
template <class T, int Dim>
class GlobalTile {
 public:
  SIDELONG_DEVICE GlobalTile(const Strided<5>& tensor, int batch, int row, int head, int first_token) {
    const int token = first_token + token_of(group_thread(), group_thread() % 2);
    const int channel = group_thread() % kQuad / 2 * 8;
    data_ = tensor.at<T>(batch, row, head, token) + channel;
    channels_ = row < tensor.shape[1] && token < tensor.shape[3] ? static_cast<int>(tensor.shape[4]) - channel : 0;
  }

  SIDELONG_DEVICE void load(Features<Dim>& x) const {
#pragma unroll
    for (int c = 0; c < Dim; c += 16) {
      const uint4 vector = transpose_in_quad(c < channels_ ? *reinterpret_cast<const uint4*>(data_ + c) : uint4{});
      const std::uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        x[c / 2 + 2 * i] = unpack<T>(words[i]).x;
        x[c / 2 + 2 * i + 1] = unpack<T>(words[i]).y;
      }
    }
  }

  SIDELONG_DEVICE void store(const Features<Dim>& x, float upper_factor, float lower_factor) const {
#pragma unroll
    for (int c = 0; c < Dim; c += 16) {
      const auto word = [&](int i, float by) { return pack<T>(x[c / 2 + i] * by, x[c / 2 + i + 1] * by); };
      const uint4 vector = transpose_in_quad(
          {word(0, upper_factor), word(2, lower_factor), word(4, upper_factor), word(6, lower_factor)});
      if (c < channels_) *reinterpret_cast<uint4*>(data_ + c) = vector;
    }
  }

 private:
  T* data_;
  int channels_;
};

}  // namespace sidelong::cuda
