// How a warp holds its 16 pairs of a tile, and moves them between registers and global memory.
//
// The tensor cores give a thread two of the 16 rows, its upper and its lower side, and two adjacent columns in every
// eight (cuda/fragment.cuh). Which pair a row is, and which channel a column, is ours to choose:
//
//   channels   The thread's eight columns of a unit are eight adjacent channels, so that they move as one vector. The
//              packed weights have their inputs and outputs in that order too (channel_at).
//   pairs      Rows 2 t and 2 t + 1 of both sides are the four pairs from 4 t on. After a transposition, a thread
//              then has four adjacent elements of a plane.
#pragma once

#include "cuda/arch/compiler.cuh"
#include "cuda/arch/mma.cuh"
#include "cuda/arch/predicated.cuh"
#include "cuda/fragment.cuh"
#include "cuda/rows/alignment.h"
#include "ops/pair_layers/fused/steps.h"

namespace sidelong::layers {

using cuda::kOctet;
using cuda::kQuad;
using cuda::side_of;

// A thread's part of a unit is 16 floats, or 8 words of two rounded values.
inline constexpr int kUnitFloats = 2 * kOctet, kUnitWords = kOctet;

inline constexpr int kWarpPairs = 16, kTileWarps = kTilePairs / kWarpPairs;
static_assert(kMostFusedStripPairs * kTileWarps <= 1 << 30);  // which leaves room for a last step of the grid

using PanelSums = float[2 * kUnitFloats];
using PanelWords = std::uint32_t[2 * kUnitWords];

// The channel, within its unit, that a column of the tensor cores holds.
SIDELONG_DEVICE constexpr int channel_at(int column) { return column % 8 / 2 * kOctet + column / 8 * 2 + column % 2; }

// Where, among a thread's floats of a unit, channel c of its octet is.
SIDELONG_DEVICE constexpr int index_of(int side, int c) { return c / 2 * 4 + 2 * side + c % 2; }

SIDELONG_DEVICE int first_own_channel() { return cuda::lane() % kQuad * kOctet; }

// Of the upper side, among the warp's pairs. The lower side's is two further on.
SIDELONG_DEVICE int first_own_pair() { return cuda::lane() / kOctet * 4 + cuda::lane() / kQuad % 2; }

// One side of a unit, from the 16 bytes of its octet.
SIDELONG_DEVICE void set_words(std::uint32_t* unit, int side, uint4 octet) {
  unit[side] = octet.x, unit[side + 2] = octet.y, unit[side + 4] = octet.z, unit[side + 6] = octet.w;
}

// The same in float32, where 16 bytes are half an octet.
SIDELONG_DEVICE void set_floats(float* unit, int side, int half, uint4 bits) {
  float* own = unit + index_of(side, 4 * half);
  own[0] = __uint_as_float(bits.x), own[1] = __uint_as_float(bits.y);
  own[4] = __uint_as_float(bits.z), own[5] = __uint_as_float(bits.w);
}

template <class T, int Units = 1>
SIDELONG_DEVICE void round_units(std::uint32_t* words, const float* x) {
#pragma unroll
  for (int i = 0; i < Units * kUnitWords; ++i) words[i] = cuda::pack<T>(x[2 * i], x[2 * i + 1]);
}

template <class T>
SIDELONG_DEVICE float widened(const std::uint32_t* words, int i) {
  return i % 2 == 0 ? cuda::unpack<T>(words[i / 2]).x : cuda::unpack<T>(words[i / 2]).y;
}

template <class T>
SIDELONG_DEVICE std::uint32_t multiply_halves(std::uint32_t a, std::uint32_t b) {
  using Both = std::conditional_t<std::is_same_v<T, cuda::Half>, __half2, __nv_bfloat162>;
  const Both product = __hmul2(reinterpret_cast<const Both&>(a), reinterpret_cast<const Both&>(b));
  return reinterpret_cast<const std::uint32_t&>(product);
}

// Sets both sides of a unit to a vector's channels from `first` on.
SIDELONG_DEVICE void start_unit(float* sums, const float* bias, int first) {
  const auto* own = reinterpret_cast<const float2*>(bias + first + first_own_channel());
#pragma unroll
  for (int c = 0; c < kOctet; c += 2) {
    sums[index_of(0, c)] = sums[index_of(1, c)] = own[c / 2].x;
    sums[index_of(0, c + 1)] = sums[index_of(1, c + 1)] = own[c / 2].y;
  }
}

SIDELONG_DEVICE void start_panel(PanelSums& sums, const float* bias, int first, int second) {
  start_unit(sums, bias, first);
  start_unit(sums + kUnitFloats, bias, second);
}

SIDELONG_DEVICE void start_panel(PanelSums& sums, const float* bias, int first) {
  start_panel(sums, bias, first, first + kUnit);
}

template <class Vector>
SIDELONG_DEVICE Vector& in_global(std::byte* at) {
  __builtin_assume(__isGlobal(at));
  return *reinterpret_cast<Vector*>(at);
}

// A thread's two rows of a tensor, in type T or in float32. A row that is absent is not written.
template <class T>
struct TileRows {
  std::byte* rows[2];  // at the thread's own octet of the first unit
  bool is_present[2];
  bool is_float;

  // Of a unit of type T, or with `half`, of float32.
  SIDELONG_DEVICE uint4& octet(int side, int first) const { return in_global<uint4>(rows[side] + first * sizeof(T)); }
  SIDELONG_DEVICE uint4& octet(int side, int first, int half) const {
    return in_global<uint4>(rows[side] + first * sizeof(float) + half * sizeof(uint4));
  }

  template <int Units = 1>
  SIDELONG_DEVICE void store_words(const std::uint32_t* words, int first) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
#pragma unroll
      for (int unit = 0; unit < Units; ++unit) {
        const std::uint32_t* own = words + unit * kUnitWords + side;
        cuda::store_if(is_present[side], &octet(side, first + unit * kUnit), uint4{own[0], own[2], own[4], own[6]});
      }
    }
  }

  template <int Units = 1>
  SIDELONG_DEVICE void store(const float* x, int first) const {
    if (!is_float) {
      std::uint32_t words[Units * kUnitWords];
      round_units<T, Units>(words, x);
      return store_words<Units>(words, first);
    }
#pragma unroll
    for (int i = 0; i < 4 * Units; ++i) {
      const int unit = i / 4, side = i / 2 % 2, half = i % 2;
      const auto bits = [&](int c) { return __float_as_uint(x[unit * kUnitFloats + index_of(side, 4 * half + c)]); };
      cuda::store_if(is_present[side], &octet(side, first + unit * kUnit, half),
                     uint4{bits(0), bits(1), bits(2), bits(3)});
    }
  }
};

// A warp's 16 pairs in some planes of 16 bits.
struct TilePlanes {
  std::byte* start;  // the thread's four pairs in its first plane
  unsigned stride;   // in bytes
  bool is_present;

  // The thread's words i and i + 1 of a unit, for an even i, as they lie in memory: each still to be transposed.
  SIDELONG_DEVICE uint2& pairs(int first, int i) const {
    return in_global<uint2>(start + static_cast<unsigned>(first + i) * std::uint64_t{stride});
  }

  SIDELONG_DEVICE void store(const std::uint32_t* words, int first) const {
#pragma unroll
    for (int i = 0; i < kUnitWords; i += 2) {
      const uint2 both = {cuda::transpose_matrix(words[i]), cuda::transpose_matrix(words[i + 1])};
      cuda::store_if(is_present, &pairs(first, i), both);
    }
  }
};

// An element of any type. Its load can be in flight until the value is asked for.
class Element {
 public:
  Element() = default;
  // Unless it `exists`, it has the bits of `otherwise`. So that is 0, or the tensor's type is float32.
  SIDELONG_DEVICE Element(const PairTensor& tensor, std::int64_t offset, bool exists, float otherwise = 0) {
    const int size = tensor.type == DataType::kFloat32 ? 4 : tensor.type == DataType::kBool ? 1 : 2;
    const std::byte* at = static_cast<const std::byte*>(tensor.data) + offset * size;
    bits_ = cuda::load_bits(at, size, exists, __float_as_uint(otherwise));
  }

  SIDELONG_DEVICE float value(DataType type) const {
    const std::uint32_t bits = cuda::kept_in_register(bits_);
    const float wide = __uint_as_float(type == DataType::kBFloat16 ? bits << 16 : bits);
    const float narrow = type == DataType::kBool ? static_cast<float>(bits != 0) : cuda::unpack<cuda::Half>(bits).x;
    return type == DataType::kBool || type == DataType::kFloat16 ? narrow : wide;
  }

 private:
  std::uint32_t bits_;
};

template <class T>
class WarpTile {
 public:
  SIDELONG_DEVICE WarpTile(const TilePlace& place, int warp) : place_(place), first_(warp * kWarpPairs) {}

  SIDELONG_DEVICE bool is_real(int side) const { return own(side) < place_.real_left; }

  // Of a real pair's first channel. Here and below, an unsigned index takes half the instructions of a signed one.
  SIDELONG_DEVICE std::int64_t offset(const PairTensor& tensor, int side) const {
    const unsigned batch = place_.batch, row = place_.row, column = place_.column + own(0);
    return tensor.offset(batch, row, column) + 2 * side * tensor.stride[2];
  }

  SIDELONG_DEVICE TileRows<T> rows(const PairTensor& tensor) const {
    const bool is_float = tensor.type == DataType::kFloat32;
    const auto row = [&](int side) {
      return static_cast<std::byte*>(tensor.data) +
             ((offset(tensor, side) + first_own_channel()) << (is_float ? 2 : 1));
    };
    return {{row(0), row(1)}, {tensor && is_real(0), tensor && is_real(1)}, is_float};
  }

  SIDELONG_DEVICE TileRows<T> rows(const Matrix& m) const {
    T* upper = m.at<T>(strip_pair(own(0))) + first_own_channel();
    const auto has = [&](int side) { return m && own(side) < place_.pairs_left; };
    return {{reinterpret_cast<std::byte*>(upper), reinterpret_cast<std::byte*>(upper + 2 * m.stride[0])},
            {has(0), has(1)},
            false};
  }

  SIDELONG_DEVICE TilePlanes planes(const Matrix& m) const {
    const int row = cuda::lane() / kQuad;  // after the transposition, it is a column of the tensor cores
    const int pair = first_ + cuda::lane() % kQuad * 4;
    const unsigned channel = channel_at(row), stride = m.stride[0];
    T* start = m.at<T>() + channel * std::uint64_t{stride} + strip_pair(pair);
    return {reinterpret_cast<std::byte*>(start), 2 * stride, m && pair < place_.pairs_left};
  }

  // One number for a pair: 0 at a pad, and otherwise 1 if the tensor is absent.
  SIDELONG_DEVICE Element factor(const PairTensor& tensor, int side) const {
    return {tensor, offset(tensor, side), tensor && is_real(side), !tensor && is_real(side) ? 1.0F : 0.0F};
  }

  // Writes a number for each of the strip's pairs, if the line of float32 is present.
  SIDELONG_DEVICE void store(float2 sides, const Line& to) const {
    const int side = cuda::lane() % kQuad;
    if (to && side < 2 && own(side) < place_.pairs_left)
      to.at<float>()[strip_pair(own(side))] = side == 0 ? sides.x : sides.y;
  }

 private:
  SIDELONG_DEVICE int own(int side) const { return first_ + first_own_pair() + 2 * side; }
  SIDELONG_DEVICE unsigned strip_pair(int of_tile) const { return place_.pair + of_tile; }

  TilePlace place_;
  int first_;  // of the tile's pairs
};

}  // namespace sidelong::layers
