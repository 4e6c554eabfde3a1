#include "core/rows.h"

namespace sidelong {

Rows rows_of(const TensorView& tensor, std::span<const std::int64_t> shape) {
  const int rank = static_cast<int>(shape.size());
  const auto stride_of = [&](int axis) {
    const int own = axis - (rank - tensor.rank);
    return own < 0 || tensor.shape[own] != shape[axis] ? 0 : tensor.strides[own];
  };
  Rows rows{.data = tensor.data, .type = tensor.type, .column_stride = stride_of(rank - 1)};
  std::int64_t size = 1;  // of the run of axes that merge into the outer one so far
  for (int axis = rank - 2; axis >= 0; --axis) {
    if (shape[axis] <= 1) continue;
    if (size > 1 && stride_of(axis) != size * rows.outer_stride) {
      rows.inner[rows.inner_axes++] = {Divisor(size), rows.outer_stride};
      size = 1;
    }
    if (size == 1) rows.outer_stride = stride_of(axis);
    size *= shape[axis];
  }
  return rows;
}

std::int64_t count_rows(std::span<const std::int64_t> shape) {
  std::int64_t count = 1;
  for (const std::int64_t size : shape.first(shape.size() - 1)) count *= size;
  return count;
}

}  // namespace sidelong
