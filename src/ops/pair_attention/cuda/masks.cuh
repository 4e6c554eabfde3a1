// Reading a row of the key mask.
#pragma once

#include "cuda/numeric.cuh"
#include "ops/pair_attention/problem.h"

namespace sidelong::pair {

// What the mask adds at keys `first`, `first + step` and so on of a row, with all the loads in flight together. Rows
// and keys past the problem's are hidden.
template <int Count>
SIDELONG_DEVICE void read_masks(float (&values)[Count], const Problem& p, int batch, int row, int first, int step) {
  const Tensor& mask = p.key_mask;
  const int last = static_cast<int>(p.keys) - 1;
#pragma unroll
  for (float& value : values) value = 0;
  const auto read = [&]<class T>() {
    const T* line = mask.at<T>(batch, row, 0);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const T element = line[static_cast<unsigned>(min(first + i * step, last)) * mask.stride[4]];
      values[i] = static_cast<float>(element);
      if constexpr (sizeof(T) == 1) values[i] = element != 0 ? 0 : -kInfinity;
    }
  };
  if (mask && row < p.rows) {
    mask.type == DataType::kBool ? read.template operator()<std::uint8_t>() : cuda::with_float_type(mask.type, read);
  }
#pragma unroll
  for (int i = 0; i < Count; ++i) values[i] = row < p.rows && first + i * step <= last ? values[i] : -kInfinity;
}

// Calls visit(key, its mask) for this lane's keys below `end`.
template <class Visit>
SIDELONG_DEVICE void for_each_key(const Problem& p, int batch, int row, int end, Visit visit) {
  constexpr int kInFlight = 8;
#pragma unroll 1
  for (int first = static_cast<int>(threadIdx.x % cuda::kWarpSize); first < end; first += kInFlight * cuda::kWarpSize) {
    float values[kInFlight];
    read_masks(values, p, batch, row, first, cuda::kWarpSize);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * cuda::kWarpSize < end) visit(first + i * cuda::kWarpSize, values[i]);
    }
  }
}

// Of a row of the mask. A whole warp calls it.
SIDELONG_DEVICE float find_mask_offset(const Problem& p, int batch, int row) {
  if (!p.key_mask || p.key_mask.type == DataType::kBool) return 0;
  float largest = -kInfinity;
  for_each_key(p, batch, row, static_cast<int>(p.keys),
               [&](int /*key*/, float mask) { largest = fmaxf(largest, mask); });
  return mask_offset(cuda::max_across(largest, cuda::kWarpSize));
}

}  // namespace sidelong::pair
