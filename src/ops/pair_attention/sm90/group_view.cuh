// One consumer warpgroup's part of the slots that are current in shared memory.
#pragma once

#include "ops/pair_attention/sm90/products.cuh"
#include "ops/pair_attention/sm90/shared_memory.cuh"

namespace sidelong::pair::sm90 {

template <class T, class L>
class GroupView {
 public:
  SIDELONG_DEVICE GroupView(const SharedMemory<L>& shared, int group)
      : shared_(shared), origin_(Operand::at(shared.base)), group_(group) {
    shared_.bias.slot = group;
    thread_bias_ = kept_in_register(thread_bias_);
  }

  SIDELONG_DEVICE Operand owned(int tensor, int row) const {
    return origin_ + (shared_.owned_offset() + group_ * L::kTileBytes) +
           (row * L::kOwnedRowBytes + tensor * L::kOwnedTensorBytes);
  }
  SIDELONG_DEVICE Operand streamed(int tensor, int row) const {
    return origin_ + shared_.stage_offset() + (tensor * L::kStreamedTensorBytes + row * L::kTileBytes);
  }
  SIDELONG_DEVICE AddendsTile<false> owned_addends(int row) const {
    return {origin_ + (shared_.owned_offset() + group_ * kAddendsTileBytes) +
            (row * L::kOwnedRowBytes + L::kOwnedAddendsAt)};
  }
  SIDELONG_DEVICE AddendsTile<false> streamed_addends(int row) const {
    return {origin_ + shared_.stage_offset() + (L::kStreamedAddendsAt + row * kAddendsTileBytes)};
  }
  // What all tokens share. Forward, that is a query's addends with no log-sum-exp; backward, it is the selector.
  SIDELONG_DEVICE AddendsTile<true> constant_addends() const { return {origin_ + SharedMemory<L>::kConstantAddendsAt}; }

  // Of this group's tile in one row.
  SIDELONG_DEVICE TileCoord coord(int row) const {
    const TileCoord first = shared_.coord(shared_.work_tiles, group_);
    return {first.batch, first.head, first.row + row, first.tile};
  }

  // These three work on the slot of the row whose results are due.
  SIDELONG_DEVICE void put_result(int result, const Features<L::kDim>& x, float upper, float lower) const {
#pragma unroll
    for (int c = 0; c < L::kDim; c += 16) {
      const auto word = [&](int i, float by) { return pack<T>(x[c / 2 + i] * by, x[c / 2 + i + 1] * by); };
      store_matrices(result_line(c) + result * L::kOwnedTensorBytes,
                     {word(0, upper), word(2, lower), word(4, upper), word(6, lower)});
    }
  }

  SIDELONG_DEVICE void get_gate(Features<L::kDim>& gate) const {
#pragma unroll
    for (int c = 0; c < L::kDim; c += 16) {
      std::uint32_t words[4];
      load_matrices(words, result_line(c));
#pragma unroll
      for (int i = 0; i < 4; ++i)
        gate[c / 2 + 2 * i] = unpack<T>(words[i]).x, gate[c / 2 + 2 * i + 1] = unpack<T>(words[i]).y;
    }
  }

  SIDELONG_DEVICE void put_sums(const float (&row_maxes)[2], const float (&sums)[2]) const {
    const int thread = group_thread();
    auto* pairs = &record_at<float2>(shared_.base + shared_.result_offset() + L::kSumsAt);
    for (int side = 0; side < 2 && thread % kQuad == 0; ++side) {
      pairs[group_ * kTileTokens + token_of(thread, side)] = {row_maxes[side], sums[side]};
    }
  }

  // These two leave this thread's part of the current tile of the bias, times log2(e), in `bias`. They are apart so
  // that nothing waits for the loads.
  SIDELONG_DEVICE void load_bias(Scores& bias) const {
#pragma unroll
    for (int i = 0; i < kThreadScores / (L::kWideBias ? 1 : 2); i += 4) {
      const uint4 vector = load_shared(thread_bias_ + shared_.bias_offset() + i * kGroupThreads * sizeof(float));
      bias[i] = __uint_as_float(vector.x), bias[i + 1] = __uint_as_float(vector.y);
      bias[i + 2] = __uint_as_float(vector.z), bias[i + 3] = __uint_as_float(vector.w);
    }
  }

  SIDELONG_DEVICE void convert_bias(Scores& bias) const {
    constexpr int kHalf = kThreadScores / 2;
#pragma unroll
    for (int i = 0; i < kHalf && !L::kWideBias; ++i) {
      const float2 pair = unpack<T>(__float_as_uint(bias[i]));
      bias[i] = pair.x * kLog2e;
      bias[kHalf + i] = pair.y * kLog2e;
    }
  }

 protected:
  SharedMemory<L> shared_;
  Operand origin_;
  int group_;

 private:
  // The line of a swizzled tile that this lane names to load_matrices and store_matrices.
  SIDELONG_DEVICE SharedAddress result_line(int channel) const {
    const unsigned thread = group_thread();
    return shared_.base + shared_.result_offset() + group_ * L::kTileBytes +
           swizzled<L::kDim>(thread / kWarpSize * 16 + thread % 16, thread / 16 % 2 * 8 + channel);
  }

  SharedAddress thread_bias_ = shared_.base + group_thread() * sizeof(uint4);
};

}  // namespace sidelong::pair::sm90
