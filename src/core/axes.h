// The leading axes of tensors that broadcast to one shape, merged into as few as their strides allow.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "sidelong/core.h"

namespace sidelong {

// 0 where the tensor broadcasts.
inline std::int64_t stride_along(const TensorView& tensor, std::span<const std::int64_t> shape, int axis) {
  const int own = axis - (static_cast<int>(shape.size()) - tensor.rank);
  return own < 0 || tensor.shape[own] != shape[axis] ? 0 : tensor.strides[own];
}

inline const TensorView* address_of(const std::optional<TensorView>& tensor) { return tensor ? &*tensor : nullptr; }

template <std::size_t Tensors>
struct MergedAxis {
  std::int64_t size = 1;
  std::array<std::int64_t, Tensors> strides{};
};

// Calls visit(axis) for all but the columns, the innermost first, and at least once. Neighbours merge where every
// tensor allows it. A tensor that is null has strides of 0.
template <std::size_t Tensors, class Visit>
void for_each_leading_axis(const std::array<const TensorView*, Tensors>& tensors, std::span<const std::int64_t> shape,
                           Visit visit) {
  MergedAxis<Tensors> merged;
  const auto continues = [&merged](std::int64_t outer, std::int64_t inner) { return outer == inner * merged.size; };
  for (int index = static_cast<int>(shape.size()) - 2; index >= 0; --index) {
    if (shape[index] <= 1) continue;
    MergedAxis<Tensors> axis{shape[index]};
    for (std::size_t i = 0; i < Tensors; ++i) {
      if (tensors[i] != nullptr) axis.strides[i] = stride_along(*tensors[i], shape, index);
    }
    if (merged.size > 1 && std::ranges::equal(axis.strides, merged.strides, continues)) {
      merged.size *= axis.size;
      continue;
    }
    if (merged.size > 1) visit(merged);
    merged = axis;
  }
  visit(merged);
}

}  // namespace sidelong
