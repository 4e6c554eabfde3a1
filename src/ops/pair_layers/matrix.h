// Views of lines and matrices. An absent one has no data, and any part of it is absent too.
#pragma once

#include <cstddef>

#include "core/strided.h"

namespace sidelong::layers {

using Line = Strided<1>;
using Matrix = Strided<2>;

template <int Rank>
SIDELONG_HOST_DEVICE void* element_address(const Strided<Rank>& tensor, std::int64_t offset) {
  return tensor ? static_cast<std::byte*>(tensor.data) + offset * size_of(tensor.type) : nullptr;
}

SIDELONG_HOST_DEVICE Line row_of(const Matrix& m, std::int64_t row) {
  return {element_address(m, row * m.stride[0]), m.type, {m.shape[1]}, {m.stride[1]}};
}

SIDELONG_HOST_DEVICE Line part_of(const Line& line, std::int64_t first, std::int64_t count) {
  return {element_address(line, first * line.stride[0]), line.type, {count}, {line.stride[0]}};
}

inline Matrix row_major(void* data, DataType type, std::int64_t rows, std::int64_t columns) {
  return {data, type, {rows, columns}, {columns, 1}};
}

inline Matrix present_if(bool condition, Matrix m) {
  if (!condition) m.data = nullptr;
  return m;
}

inline Matrix transposed(const Matrix& m) {
  return {m.data, m.type, {m.shape[1], m.shape[0]}, {m.stride[1], m.stride[0]}};
}

inline Matrix rows_of(Matrix m, std::int64_t first, std::int64_t count) {
  m.data = element_address(m, first * m.stride[0]);
  m.shape[0] = count;
  return m;
}

inline Matrix columns_of(const Matrix& m, std::int64_t first, std::int64_t count) {
  return transposed(rows_of(transposed(m), first, count));
}

template <int Rank>
TensorView view_of(const Strided<Rank>& tensor, Device device) {
  TensorView view{.data = tensor.data, .type = tensor.type, .device = device, .rank = Rank};
  for (int axis = 0; axis < Rank; ++axis) {
    view.shape[axis] = tensor.shape[axis];
    view.strides[axis] = tensor.stride[axis];
  }
  return view;
}

}  // namespace sidelong::layers
