#include "core/aliasing.h"

#include <algorithm>

#include "core/check.h"
#include "core/strided.h"

namespace sidelong {
namespace {

struct Bytes {
  std::int64_t first;
  std::int64_t count;
};

// The bytes that a tensor spans, leaving out the axes that step by a multiple of `period`, if that is not 0.
Bytes extent(const TensorView& tensor, std::int64_t period) {
  const int size = element_size(tensor.type);
  Bytes bytes{reinterpret_cast<std::intptr_t>(tensor.data), size};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const std::int64_t step = tensor.strides[axis] * size;
    if (period != 0 && step % period == 0) continue;
    const std::int64_t reach = step * (tensor.shape[axis] - 1);
    bytes.first += std::min<std::int64_t>(reach, 0);
    bytes.count += std::abs(reach);
  }
  return bytes;
}

bool is_empty(const TensorView& tensor) { return std::ranges::count(shape_of(tensor), 0) != 0; }

}  // namespace

int element_size(DataType type) { return type == DataType::kFloat64 ? 8 : size_of(type); }

bool is_same_view(const TensorView& a, const TensorView& b) {
  if (a.data != b.data || a.type != b.type || !std::ranges::equal(shape_of(a), shape_of(b))) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

bool may_overlap(const TensorView& a, const TensorView& b) {
  if (is_empty(a) || is_empty(b)) return false;
  const Bytes whole_a = extent(a, 0);
  const Bytes whole_b = extent(b, 0);
  if (whole_a.first + whole_a.count <= whole_b.first || whole_b.first + whole_b.count <= whole_a.first) return false;
  // Slices of one tensor take different parts of each step along one of its axes.
  for (int axis = 0; axis < a.rank; ++axis) {
    const std::int64_t period = std::abs(a.strides[axis]) * element_size(a.type);
    if (period == 0) continue;
    const Bytes part_a = extent(a, period);
    const Bytes part_b = extent(b, period);
    const std::int64_t gap = ((part_b.first - part_a.first) % period + period) % period;
    if (gap >= part_a.count && gap + part_b.count <= period) return false;
  }
  return true;
}

}  // namespace sidelong
