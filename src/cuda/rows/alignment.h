// Which accesses a tensor's rows allow. Plans include this, so it is plain C++.
#pragma once

#include "core/rows.h"

namespace sidelong::cuda {

inline constexpr int kOctet = 8;  // adjacent columns that a thread moves at once; see octets.cuh

// What a kernel is compiled to assume of a tensor. The more it assumes, the fewer registers it needs.
enum class Access : std::uint8_t {
  kAligned,   // rows are evenly spaced; octets are whole, and move in 16-byte accesses
  kAdjacent,  // octets are whole and their columns adjacent; they move element by element unless aligned
  kAny,
};

// Whether a tensor allows Access::kAligned, from the first column of every row. An absent one does.
inline bool is_aligned(const Rows& tensor) {
  const auto bits = reinterpret_cast<std::intptr_t>(tensor.data) | tensor.outer_stride * size_of(tensor.type);
  return !tensor || (tensor.inner_axes == 0 && tensor.column_stride == 1 && bits % 16 == 0);
}

// Whether two tensors of one type allow it from the same columns.
inline bool are_aligned_alike(const Rows& a, const Rows& b) {
  const auto apart = reinterpret_cast<std::intptr_t>(a.data) - reinterpret_cast<std::intptr_t>(b.data);
  return a.column_stride == 1 && b.column_stride == 1 && a.inner_axes == 0 && b.inner_axes == 0 &&
         (apart | (a.outer_stride - b.outer_stride) * size_of(a.type)) % 16 == 0;
}

}  // namespace sidelong::cuda
