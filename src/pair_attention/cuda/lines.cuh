// What both GPU families do to a line of the scores, the bias or the key mask.
#pragma once

#include "common/arena.h"
#include "cuda/device.h"
#include "cuda/numeric.cuh"
#include "pair_attention/problem.h"

namespace sidelong::pair {

// The scale that the logits use. One nearer zero than this gives the same logits to float32, and dividing
// by it would overflow.
inline float logit_scale(float scale) {
  constexpr float kSmallest = 0x1p-60F;
  return scale > -kSmallest && scale < kSmallest ? kSmallest : scale;
}

// What the tensor-core kernels add for a bias or a mask, after its offset is taken. A query that these bounds change
// gets a large row maximum, and so takes the exact path:
// - A finite value stops at a floor, where it cannot overflow when it is divided by the scale.
// - A large bias becomes huge, or a mask might cancel it and leave a small logit with a large error.
inline constexpr float kLargeBias = -kMaskLikeBias;
SIDELONG_DEVICE float floor_finite(float x) {
  constexpr float kFloor = -0x1p60F;
  return x < kFloor && x != -kInfinity ? kFloor : x;
}
SIDELONG_DEVICE float bound_bias(float x) { return x > kLargeBias ? 0x1p62F : floor_finite(x); }

// A forward sweep moves a query's shift when its weights pass this. float16 ends at 2^16; the other limit leaves
// float32 room for the sum of weights times values.
template <class T>
inline constexpr float kWeightLimit = std::is_same_v<T, cuda::Half> ? 0x1p15F : 0x1p50F;
inline constexpr float kNoShift = -0x1p100F;  // finite, so that a hidden key's weight is 0 and not NaN

// What is taken from each line of the bias, as [planes][queries], and of the mask, as [batch][rows].
struct Offsets {
  float* bias = nullptr;
  float* mask = nullptr;

  Offsets() = default;
  Offsets(const Problem& p, Arena& arena)
      : bias(arena.take<float>(p.bias_planes() * p.queries)), mask(arena.take<float>(p.batch * p.rows)) {}

  // The sum of a query's two.
  SIDELONG_DEVICE float operator()(const Problem& p, int batch, int row, int head, int query) const {
    return (p.pair_bias ? bias[p.bias_plane(batch, head) * p.queries + query] : 0) + mask[batch * p.rows + row];
  }
};

// Writes a query's stats, and its log-sum-exp with offsets(p, batch, row, head, query) given back, where wanted.
template <class OffsetsOf>
SIDELONG_DEVICE void write_lse(const Problem& p, int batch, int row, int head, int query, float first, float second,
                               const OffsetsOf& offsets) {
  if (p.stats) {
    float* stats = p.stats.at<float>(batch, row, head, query);
    const bool apart = p.stats.shape[4] > 1;
    stats[0] = apart ? first : first + second;
    if (apart) stats[p.stats.stride[4]] = second;
  }
  if (p.lse) *p.lse.at<float>(batch, row, head, query) = first + second + offsets(p, batch, row, head, query);
}

// What the mask adds at keys `first`, `first + step` and so on of a row, with all the loads in flight together. Rows
// and keys past the problem's are hidden.
template <int Count>
SIDELONG_DEVICE void read_masks(float (&values)[Count], const Problem& p, int batch, int row, int first, int step) {
  const Strided& mask = p.key_mask;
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

// The offset of the line of the bias that begins at `start`. A whole warp calls it, and stops at the first values that
// rule an offset out.
SIDELONG_DEVICE float find_bias_offset(const Problem& p, std::int64_t start) {
  float largest = -kInfinity;
  for (std::int64_t first = 0; first < p.keys && largest < kMaskLikeBias; first += cuda::kWarpSize) {
    const std::int64_t key = first + threadIdx.x % cuda::kWarpSize;
    if (key < p.keys) largest = fmaxf(largest, cuda::load(p.pair_bias, start + key * p.pair_bias.stride[4]));
    largest = cuda::max_across(largest, cuda::kWarpSize);
  }
  return bias_offset(largest);
}

// The same for a line to each lane. Its first value nearly always rules an offset out; the warp searches the others.
SIDELONG_DEVICE float find_own_bias_offset(const Problem& p, std::int64_t start, bool inside) {
  float offset = 0;
  const bool low = inside && cuda::load(p.pair_bias, start) < kMaskLikeBias;
  for (unsigned lanes = __ballot_sync(cuda::kFullWarp, low); lanes != 0; lanes &= lanes - 1) {
    const int lane = __ffs(static_cast<int>(lanes)) - 1;
    const float found = find_bias_offset(p, __shfl_sync(cuda::kFullWarp, start, lane));
    if (threadIdx.x % cuda::kWarpSize == lane) offset = found;
  }
  return offset;
}

// Of the bias or its gradient, as [batch, 1, heads, queries, keys].
SIDELONG_DEVICE std::int64_t plane_offset(const Strided& tensor, unsigned plane) {
  const auto heads = static_cast<unsigned>(tensor.shape[2]);
  return tensor.offset(plane / heads, 0, plane % heads);
}

// Adds up the heads of [batch][rows][heads][keys], in order.
void sum_mask_gradient(const float* sums, std::int64_t heads, const Strided& gradient, const cuda::Queue& queue);

}  // namespace sidelong::pair
