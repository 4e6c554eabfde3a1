#include "core/rows.h"

#include "core/axes.h"

namespace sidelong {

Rows rows_of(const TensorView& tensor, std::span<const std::int64_t> shape) {
  Rows rows{.data = tensor.data,
            .type = tensor.type,
            .column_stride = stride_along(tensor, shape, static_cast<int>(shape.size()) - 1)};
  std::int64_t size = 1;  // of the outermost axis so far
  for_each_leading_axis(std::array{&tensor}, shape, [&](const MergedAxis<1>& axis) {
    if (size > 1) rows.inner[rows.inner_axes++] = {Divisor(size), rows.outer_stride};
    size = axis.size;
    rows.outer_stride = axis.strides[0];
  });
  return rows;
}

std::int64_t count_rows(std::span<const std::int64_t> shape) {
  std::int64_t count = 1;
  for (const std::int64_t size : shape.first(shape.size() - 1)) count *= size;
  return count;
}

}  // namespace sidelong
