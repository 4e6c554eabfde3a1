// Points, their order along a space-filling curve, and their distances. Both devices run this code.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/strided.h"

namespace sidelong::neighbors {

// Positions in the sorted order are counted in 32 bits, with room to round up to whole nodes.
inline constexpr std::int64_t kMaxPoints = 2'000'000'000;

// The caller's tensors.
struct Clouds {
  Strided<2> positions;
  Strided<1> batch;

  SIDELONG_HOST_DEVICE int count() const { return static_cast<int>(positions.shape[0]); }
};

// T is float or double. An axis that the caller lacks is 0. If any coordinate is not finite, all are NaN.
template <class T>
struct Point {
  T at[3];
  std::int32_t index;  // the caller's
  std::int64_t cloud;

  SIDELONG_HOST_DEVICE bool is_finite() const { return !std::isnan(at[0]); }
};

template <class T>
SIDELONG_HOST_DEVICE Point<T> read_point(const Clouds& from, int index) {
  Point<T> point{{}, index, 0};
  bool is_finite = true;
  for (int axis = 0; axis < 3; ++axis) {
    if (axis < from.positions.shape[1])
      point.at[axis] = *from.positions.at<const T>(index, axis) + T{0};  // -0 becomes 0
    is_finite = is_finite && std::isfinite(point.at[axis]);
  }
  if (!is_finite) point.at[0] = point.at[1] = point.at[2] = std::numeric_limits<T>::quiet_NaN();
  if (from.batch) {
    point.cloud = from.batch.type == DataType::kInt32 ? *from.batch.at<const std::int32_t>(index)
                                                      : *from.batch.at<const std::int64_t>(index);
  }
  return point;
}

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;

SIDELONG_HOST_DEVICE int highest_bit(std::uint64_t x) {
#ifdef __CUDA_ARCH__
  return 63 - __clzll(static_cast<long long>(x));
#else
  return 63 - std::countl_zero(x);
#endif
}

// Write two floats as signs and endless binary fractions. This is the place of the first digit in which they differ,
// which is the higher the more it is worth, or -1 if they are equal.
template <class T>
SIDELONG_HOST_DEVICE int first_difference(BitsOf<T> a, BitsOf<T> b) {
  constexpr int kFraction = std::numeric_limits<T>::digits - 1;
  const int bit = highest_bit(a ^ b);
  if (bit < 0) return -1;
  if (bit == 8 * sizeof(T) - 1) return std::numeric_limits<int>::max();
  const int exponent = static_cast<int>((a > b ? a : b) << 1 >> (kFraction + 1));
  return (exponent > 0 ? exponent : 1) + (bit < kFraction ? bit : kFraction);
}

// By cloud, then in Morton order, then by index. The order is taken from the floats' own digits and not from a grid,
// so it needs no bounds, and no outlier or offset coarsens it.
template <class T>
SIDELONG_HOST_DEVICE bool comes_before(const Point<T>& a, const Point<T>& b) {
  using Bits = BitsOf<T>;
  if (a.cloud != b.cloud) return a.cloud < b.cloud;
  int highest = -1;
  bool before = a.index < b.index;
  for (int axis = 0; axis < 3; ++axis) {
    const auto x = std::bit_cast<Bits>(a.at[axis]), y = std::bit_cast<Bits>(b.at[axis]);
    const int place = first_difference<T>(x, y);
    const bool any_negative = (x | y) >> (8 * sizeof(T) - 1) != 0;
    before = place > highest ? (x < y) != any_negative : before;
    highest = place > highest ? place : highest;
  }
  return before;
}

// The first of first, ..., end - 1 for which is_before is false, or `end`.
template <class IsBefore>
SIDELONG_HOST_DEVICE int partition_point(int first, int end, const IsBefore& is_before) {
  while (first < end) {
    const int middle = first + (end - first) / 2;
    if (is_before(middle)) {
      first = middle + 1;
    } else {
      end = middle;
    }
  }
  return first;
}

// The bits of a float32 squared distance. As unsigned numbers they are ordered as the distances are, with NaN last.
using Square = std::uint32_t;
inline constexpr Square kInfiniteSquare = std::bit_cast<Square>(kInfinity);

// Each step rounds on its own (the build turns off fused multiply-adds here). So every device gives the same bits, and
// the distance to a box is never more than that to a point in it.
template <class T>
SIDELONG_HOST_DEVICE Square square_of(T x, T y, T z) {
  return std::bit_cast<Square>(static_cast<float>(x * x + y * y + z * z));
}

// A Square in the high half, and what breaks ties in the low one.
using Key = std::uint64_t;

SIDELONG_HOST_DEVICE Key key_of(Square square, std::int32_t tie) {
  return Key{square} << 32 | static_cast<std::uint32_t>(tie);
}
SIDELONG_HOST_DEVICE Square square_in(Key key) { return static_cast<Square>(key >> 32); }

}  // namespace sidelong::neighbors
