// How a warp holds its 16 pairs, and moves them between registers and global memory with no staging.
//
// The tensor cores give a thread two of the 16 rows, its upper and its lower side, and two adjacent columns in every
// eight (cuda/fragment.cuh). Which pair a row is, and which channel a column, is ours to choose:
//
//   channels   The thread's eight columns of a unit are eight adjacent channels, so that they move as one vector. The
//              packed weights have their inputs and outputs in that order too (channel_at).
//   pairs      Rows 2 t and 2 t + 1 of both sides are the four pairs from 4 t on. After a transposition, a thread
//              then has four adjacent elements of a plane.
#pragma once

#include "cuda/arch/global_memory.cuh"
#include "cuda/arch/mma.cuh"
#include "cuda/fragment.cuh"
#include "cuda/rows/alignment.h"
#include "ops/pair_layers/fused/steps.h"

namespace sidelong::layers {

using cuda::kOctet;
using cuda::kQuad;
using cuda::side_of;

// A thread's part of a unit is 16 floats, or 8 words of two rounded values.
inline constexpr int kUnitFloats = 2 * kOctet, kUnitWords = kOctet;

using PanelSums = float[2 * kUnitFloats];
using PanelWords = std::uint32_t[2 * kUnitWords];

// The channel, within its unit, that a column of the tensor cores holds.
SIDELONG_DEVICE constexpr int channel_at(int column) { return column % 8 / 2 * kOctet + column / 8 * 2 + column % 2; }

// Where, among a thread's floats of a unit, channel c of its octet is.
SIDELONG_DEVICE constexpr int index_of(int side, int c) { return c / 2 * 4 + 2 * side + c % 2; }

SIDELONG_DEVICE int first_own_channel() { return cuda::lane() % kQuad * kOctet; }

template <class T, int Units = 1>
SIDELONG_DEVICE void round_units(std::uint32_t* words, const float* x) {
#pragma unroll
  for (int i = 0; i < Units * kUnitWords; ++i) words[i] = cuda::pack<T>(x[2 * i], x[2 * i + 1]);
}

template <class T>
SIDELONG_DEVICE float widened(const std::uint32_t* words, int i) {
  return i % 2 == 0 ? cuda::unpack<T>(words[i / 2]).x : cuda::unpack<T>(words[i / 2]).y;
}

// Sets both sides of a unit to a vector's channels from `first` on.
SIDELONG_DEVICE void start_unit(float* sums, const float* bias, int first) {
  const auto* vectors = reinterpret_cast<const float4*>(bias + first + first_own_channel());
  const float4 low = vectors[0], high = vectors[1];
  const float values[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int c = 0; c < kOctet; ++c) sums[index_of(0, c)] = sums[index_of(1, c)] = values[c];
}

SIDELONG_DEVICE void start_panel(PanelSums& sums, const float* bias, int first, int second) {
  start_unit(sums, bias, first);
  start_unit(sums + kUnitFloats, bias, second);
}

SIDELONG_DEVICE void start_panel(PanelSums& sums, const float* bias, int first) {
  start_panel(sums, bias, first, first + kUnit);
}

// A thread's two rows of a tensor, in type T or in float32. A row that is absent reads as zeros, and is not written.
template <class T>
struct TileRows {
  std::byte* rows[2];  // at the thread's own octet of the first unit
  bool is_float;

  // All the loads start before the first is used.
  template <int Units = 1>
  SIDELONG_DEVICE void load(float* x, int first) const {
    if (!is_float) {
      std::uint32_t words[Units * kUnitWords];
      load_words<Units>(words, first);
#pragma unroll
      for (int i = 0; i < Units * kUnitFloats; ++i) x[i] = widened<T>(words, i);
      return;
    }
    for_each_octet<Units, float4>(first, sizeof(float), [&](const float4* from, int unit, int side) {
      const float4 low = from != nullptr ? from[0] : float4{}, high = from != nullptr ? from[1] : float4{};
      const float values[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
      for (int c = 0; c < kOctet; ++c) x[unit * kUnitFloats + index_of(side, c)] = values[c];
    });
  }

  SIDELONG_DEVICE void store(const float* x, int first) const {
    if (!is_float) {
      std::uint32_t words[kUnitWords];
      round_units<T>(words, x);
      return store_words(words, first);
    }
    for_each_octet<1, float4>(first, sizeof(float), [&](float4* to, int /*unit*/, int side) {
      const float* own = x + 2 * side;
      if (to != nullptr) to[0] = {own[0], own[1], own[4], own[5]}, to[1] = {own[8], own[9], own[12], own[13]};
    });
  }

  // These two are for type T alone.
  template <int Units = 1>
  SIDELONG_DEVICE void load_words(std::uint32_t* words, int first) const {
    for_each_octet<Units, uint4>(first, sizeof(T), [&](const uint4* from, int unit, int side) {
      const uint4 vector = from != nullptr ? *from : uint4{};
      std::uint32_t* own = words + unit * kUnitWords + side;
      own[0] = vector.x, own[2] = vector.y, own[4] = vector.z, own[6] = vector.w;
    });
  }

  template <int Units = 1>
  SIDELONG_DEVICE void store_words(const std::uint32_t* words, int first) const {
    for_each_octet<Units, uint4>(first, sizeof(T), [&](uint4* to, int unit, int side) {
      const std::uint32_t* own = words + unit * kUnitWords + side;
      if (to != nullptr) *to = {own[0], own[2], own[4], own[6]};
    });
  }

  // Into L2. The four threads of a quad take turns along the row.
  SIDELONG_DEVICE void prefetch(int channels) const {
    constexpr int kStep = 64;  // bytes
    const int size = is_float ? sizeof(float) : sizeof(T);
#pragma unroll 1
    for (int at = cuda::lane() % kQuad * kStep; at < channels * size; at += kQuad * kStep) {
#pragma unroll
      for (const std::byte* row : rows) {
        if (row != nullptr) cuda::prefetch(row - first_own_channel() * size + at);
      }
    }
  }

 private:
  template <int Units, class Vector, class Visit>
  SIDELONG_DEVICE void for_each_octet(int first, int size, const Visit& visit) const {
#pragma unroll
    for (int unit = 0; unit < Units; ++unit) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        if (rows[side] == nullptr) {
          visit(static_cast<Vector*>(nullptr), unit, side);
        } else {
          auto* at = reinterpret_cast<Vector*>(rows[side] + (first + unit * kUnit) * size);
          __builtin_assume(at != nullptr && __isGlobal(at));
          visit(at, unit, side);
        }
      }
    }
  }
};

// A warp's 16 pairs in some planes of 16 bits. A strip of planes ends at a whole warp's pairs.
struct TilePlanes {
  std::uint16_t* start;  // the thread's four pairs in its first plane; null past the strip
  std::int64_t stride;

  // Leaves a unit as it lies in memory, so that the loads can be in flight until `arrange`.
  SIDELONG_DEVICE void fetch(std::uint32_t* words, int first) const {
    const std::uint16_t* from = start + first * stride;
#pragma unroll
    for (int i = 0; i < kUnitWords; i += 2, from += 2 * stride) {
      const uint2 both = start != nullptr ? *reinterpret_cast<const uint2*>(from) : uint2{};
      words[i] = both.x, words[i + 1] = both.y;
    }
  }

  SIDELONG_DEVICE static void arrange(std::uint32_t* words) {
#pragma unroll
    for (int i = 0; i < kUnitWords; ++i) words[i] = cuda::transpose_matrix(words[i]);
  }

  SIDELONG_DEVICE void store(const std::uint32_t* words, int first) const {
    if (start == nullptr) return;  // in the whole warp
    std::uint16_t* to = start + first * stride;
#pragma unroll
    for (int i = 0; i < kUnitWords; i += 2, to += 2 * stride) {
      *reinterpret_cast<uint2*>(to) = {cuda::transpose_matrix(words[i]), cuda::transpose_matrix(words[i + 1])};
    }
  }

  // Into L2. The four threads of a quad share their planes, so each takes its own quarter of them.
  SIDELONG_DEVICE void prefetch(int channels) const {
#pragma unroll 1
    for (int first = 0; start != nullptr && first < channels; first += kUnit) {
      cuda::prefetch(start + (first + cuda::lane() % kQuad * 2) * stride);
    }
  }
};

template <class T>
class WarpTile {
 public:
  SIDELONG_DEVICE WarpTile(const Pairs& pairs, std::int64_t first) : pairs_(pairs), first_(first) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Position at = pairs[pair(side)];
      batch_[side] = at.is_real ? static_cast<int>(at.batch) : -1;
      row_[side] = static_cast<int>(at.row), column_[side] = static_cast<int>(at.column);
    }
  }

  SIDELONG_DEVICE bool is_real(int side) const { return batch_[side] >= 0; }

  // Of a real pair's first channel.
  SIDELONG_DEVICE std::int64_t offset(const PairTensor& tensor, int side) const {
    return tensor.offset(batch_[side], row_[side], column_[side]);
  }

  SIDELONG_DEVICE TileRows<T> rows(const PairTensor& tensor) const {
    const auto row = [&](int side) {
      return is_real(side) ? element_address(tensor, offset(tensor, side) + first_own_channel()) : nullptr;
    };
    return {{static_cast<std::byte*>(row(0)), static_cast<std::byte*>(row(1))}, tensor.type == DataType::kFloat32};
  }

  SIDELONG_DEVICE TileRows<T> rows(const Matrix& m) const {
    const auto row = [&](int side) {
      return m && pair(side) < pairs_.count() ? m.at<T>(pair(side)) + first_own_channel() : nullptr;
    };
    return {{reinterpret_cast<std::byte*>(row(0)), reinterpret_cast<std::byte*>(row(1))}, false};
  }

  SIDELONG_DEVICE TilePlanes planes(const Matrix& m) const {
    const int row = cuda::lane() / kQuad;  // after the transposition, it is a column of the tensor cores
    std::uint16_t* start = m.at<std::uint16_t>(channel_at(row)) + first_ + cuda::lane() % kQuad * 4;
    return {m && first_ < pairs_.count() ? start : nullptr, m.stride[0]};
  }

  // One number for each pair: 1 if the tensor is absent, and 0 at a pad.
  SIDELONG_DEVICE float factor(const PairTensor& tensor, int side) const {
    if (!is_real(side)) return 0;
    if (!tensor) return 1;
    if (tensor.type != DataType::kBool) return cuda::load(tensor, offset(tensor, side));
    return static_cast<const std::uint8_t*>(tensor.data)[offset(tensor, side)] != 0 ? 1 : 0;
  }

 private:
  SIDELONG_DEVICE std::int64_t pair(int side) const {
    const int row = cuda::lane() / kQuad;
    return first_ + row / 2 * 4 + 2 * side + row % 2;
  }

  const Pairs& pairs_;
  std::int64_t first_;
  int batch_[2], row_[2], column_[2];
};

}  // namespace sidelong::layers
