// A checked tensor as kernels see it: five axes, with a stride of zero on each that is broadcast.
#pragma once

#include <cstdint>

#include "common/arithmetic.h"
#include "sidelong/core.h"

namespace sidelong {

SIDELONG_HOST_DEVICE constexpr int size_of(DataType type) {
  if (type == DataType::kInt64) return 8;
  return type == DataType::kFloat32 || type == DataType::kInt32 ? 4 : type == DataType::kBool ? 1 : 2;
}

struct Strided {
  static constexpr int kRank = 5;

  void* data = nullptr;  // null for a tensor that is absent or has no elements
  DataType type = DataType::kFloat32;
  std::int64_t shape[kRank] = {};
  std::int64_t stride[kRank] = {};

  SIDELONG_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  SIDELONG_HOST_DEVICE std::int64_t offset(std::int64_t a, std::int64_t b, std::int64_t c, std::int64_t d = 0,
                                           std::int64_t e = 0) const {
    return a * stride[0] + b * stride[1] + c * stride[2] + d * stride[3] + e * stride[4];
  }

  template <class T, class... Index>
  SIDELONG_HOST_DEVICE T* at(Index... index) const {
    return static_cast<T*>(data) + offset(index...);
  }

  SIDELONG_HOST_DEVICE std::int64_t count() const { return shape[0] * shape[1] * shape[2] * shape[3] * shape[4]; }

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
