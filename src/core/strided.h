// A checked tensor as kernels see it: a fixed number of axes, with a stride of zero on each that is broadcast.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "sidelong/core.h"

namespace sidelong {

SIDELONG_HOST_DEVICE constexpr int size_of(DataType type) {
  if (type == DataType::kInt64) return 8;
  return type == DataType::kFloat32 || type == DataType::kInt32 ? 4 : type == DataType::kBool ? 1 : 2;
}

template <int Rank>
struct Strided {
  static constexpr int kRank = Rank;

  void* data = nullptr;  // null for a tensor that is absent or has no elements
  DataType type = DataType::kFloat32;
  std::int64_t shape[kRank] = {};
  std::int64_t stride[kRank] = {};

  SIDELONG_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  // Indices that are left out are 0.
  template <class... Index>
  SIDELONG_HOST_DEVICE std::int64_t offset(Index... index) const {
    static_assert(sizeof...(Index) <= Rank);
    std::int64_t total = 0;
    int axis = 0;
    ((total += static_cast<std::int64_t>(index) * stride[axis++]), ...);
    return total;
  }

  template <class T, class... Index>
  SIDELONG_HOST_DEVICE T* at(Index... index) const {
    return static_cast<T*>(data) + offset(index...);
  }

  SIDELONG_HOST_DEVICE std::int64_t count() const {
    std::int64_t total = 1;
    for (const std::int64_t size : shape) total *= size;
    return total;
  }

  // The offset of an element from its position in row-major order.
  SIDELONG_HOST_DEVICE std::int64_t offset_of_element(std::int64_t position) const {
    std::int64_t total = 0;
    for (int axis = kRank - 1; axis >= 0; --axis) {
      total += position % shape[axis] * stride[axis];
      position /= shape[axis];
    }
    return total;
  }
};

}  // namespace sidelong
