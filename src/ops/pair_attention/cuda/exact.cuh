// The exact path, for queries whose logits are too large for the tensor-core kernels.
//
// Those kernels hold a logit, and later its log-sum-exp, to about 2^-22 of its size, so a bias of 1e9 would leave
// nothing of q . k. The forward kernel therefore looks at each query's row maximum, and a warp redoes the query here if
// that is large, with logits in float64. It marks the query's stats with kRedone. The backward kernels give a marked
// query weights of zero, and exact_backward.cu adds its gradients afterwards.
#pragma once

#include "cuda/rows/row_views.cuh"
#include "ops/pair_attention/cuda/bias.cuh"
#include "ops/pair_attention/cuda/buffers.h"
#include "ops/pair_attention/cuda/masks.cuh"
#include "ops/pair_attention/cuda/row_stats.cuh"

namespace sidelong::pair {

inline constexpr float kRedone = kInfinity;

// Below this, the error of a weight stays under the rounding of the type T, or of TF32 for float32.
template <class T>
inline constexpr float kLargestLogit = std::is_same_v<T, cuda::BFloat16> ? 16384 : 2048;

// Of a query whose weights, taken relative to `row_max`, add up to `sum`. One that sees no key has a sum of 0.
template <class T>
SIDELONG_DEVICE bool needs_exact_path(float row_max, float sum) {
  return sum > 0 && fabsf(row_max) > kLargestLogit<T>;
}

// Of two tokens of aligned tensors.
template <class T>
SIDELONG_DEVICE float dot_of_tokens(T* first, T* second, int dim) {
  using Token = cuda::TypedRow<T, cuda::Access::kAligned>;
  float sum = 0;
#pragma unroll 1
  for (int channel = 0; channel < dim; channel += cuda::kOctet) {
    cuda::Octet<T> a, b;
    Token{first, 1}.load(a, channel), Token{second, 1}.load(b, channel);
#pragma unroll
    for (int i = 0; i < cuda::kOctet; ++i) sum = fmaf(a[i], b[i], sum);
  }
  return sum;
}

// A weighted sum of tokens, whose channels are dealt to a warp's lanes.
template <class T>
class TokenSum {
 public:
  SIDELONG_DEVICE explicit TokenSum(int dim) : dim_(dim) {}

  // Each lane brings a token and its weight. A token of weight 0 is not read.
  SIDELONG_DEVICE void add(float weight, const T* token) {
    for (unsigned lanes = __ballot_sync(cuda::kFullWarp, weight != 0); lanes != 0; lanes &= lanes - 1) {
      const int from = __ffs(static_cast<int>(lanes)) - 1;
      const float factor = __shfl_sync(cuda::kFullWarp, weight, from);
      const auto address = __shfl_sync(cuda::kFullWarp, reinterpret_cast<std::uintptr_t>(token), from);
      const auto* channels = reinterpret_cast<const T*>(address);  // NOLINT(performance-no-int-to-ptr)
      for_each([&](int channel, float& sum) { sum = fmaf(factor, static_cast<float>(channels[channel]), sum); });
    }
  }

  // Calls visit(channel, its sum) for this lane's channels.
  template <class Visit>
  SIDELONG_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      if (const int channel = i * cuda::kWarpSize + cuda::lane(); channel < dim_) visit(channel, sums_[i]);
    }
  }

 private:
  static constexpr int kLaneChannels = kMaxDim / cuda::kWarpSize;

  int dim_;
  float sums_[kLaneChannels] = {};
};

// One query's softmax. Its logits are added up in the order of reference.py, so that they tie where those do.
template <class T>
class ExactSoftmax {
 public:
  // A whole warp calls it for one query.
  SIDELONG_DEVICE static ExactSoftmax of(const Problem& p, const Query& query) {
    ExactSoftmax softmax;
    softmax.query_ = query;
    softmax.mask_offset_ = find_mask_offset(p, query.batch, query.row);
    softmax.bias_offset_ = p.pair_bias ? find_bias_offset(p, softmax.bias_start(p)) : 0;
    double largest = std::numeric_limits<double>::lowest();
    float sum = 0;
#pragma unroll 1
    for (int key = cuda::lane(); key < p.keys; key += cuda::kWarpSize) {
      const double logit = softmax.logit(p, key);
      const float ratio = expf(-fabsf(static_cast<float>(logit - largest)));
      sum = logit > largest ? fmaf(sum, ratio, 1) : sum + ratio;
      largest = fmax(largest, logit);
    }
    softmax.largest_ = largest;
    for (int step = 1; step < cuda::kWarpSize; step *= 2) {
      softmax.largest_ = fmax(softmax.largest_, __shfl_xor_sync(cuda::kFullWarp, softmax.largest_, step));
    }
    softmax.sum_ = cuda::sum_across(sum * expf(static_cast<float>(largest - softmax.largest_)), cuda::kWarpSize);
    return softmax;
  }

  SIDELONG_DEVICE const Query& query() const { return query_; }

  // 0 for a key past the last, and if every key is hidden.
  SIDELONG_DEVICE float weight(const Problem& p, int key) const {
    return key < p.keys && sum_ != 0 ? expf(static_cast<float>(logit(p, key) - largest_)) / sum_ : 0;
  }

  SIDELONG_DEVICE float lse() const { return static_cast<float>(largest_ + logf(sum_) + bias_offset_ + mask_offset_); }

 private:
  SIDELONG_DEVICE std::int64_t bias_start(const Problem& p) const {
    return plane_offset(p.pair_bias, p.bias_plane(query_.batch, query_.head)) + query_.index * p.pair_bias.stride[3];
  }

  SIDELONG_DEVICE double logit(const Problem& p, int key) const {
    float mask[1];
    read_masks(mask, p, query_.batch, query_.row, key, 0);
    if (mask[0] == -kInfinity) return mask[0];
    const double bias = p.pair_bias ? cuda::load(p.pair_bias, bias_start(p) + key * p.pair_bias.stride[4]) : 0;
    const double dot = dot_of_tokens(query_.find<T>(p.q, query_.index), query_.find<T>(p.k, key), p.dim);
    return dot * p.scale + (bias - bias_offset_) + (static_cast<double>(mask[0]) - mask_offset_);
  }

  Query query_;
  double largest_;
  float sum_;
  float bias_offset_;
  float mask_offset_;
};

// Overwrites the forward results of each lane's `own` query where that is `wanted`. A whole warp calls it, once those
// results are in memory or were stored by this warp.
template <class T>
SIDELONG_DEVICE void redo_exactly(const Problem& p, const Query& own, bool wanted) {
  for (unsigned lanes = __ballot_sync(cuda::kFullWarp, wanted); lanes != 0; lanes &= lanes - 1) {
    __syncwarp();
    const auto share = [&](int x) { return __shfl_sync(cuda::kFullWarp, x, __ffs(static_cast<int>(lanes)) - 1); };
    const Query query{share(own.batch), share(own.row), share(own.head), share(own.index)};
    const auto softmax = ExactSoftmax<T>::of(p, query);
    TokenSum<T> out(p.dim);
#pragma unroll 1
    for (int key = cuda::lane(); key - cuda::lane() < p.keys; key += cuda::kWarpSize) {
      out.add(softmax.weight(p, key), query.find<T>(p.v, key));
    }
    out.for_each([&](int channel, float sum) {
      if (p.gate) sum *= cuda::sigmoid(static_cast<float>(query.find<T>(p.gate, query.index)[channel]));
      query.find<T>(p.out, query.index)[channel] = static_cast<T>(sum);
    });
    if (p.stats) {
      float* stats = query.find<float>(p.stats, query.index);
      if (p.stats.shape[4] > 1) stats[p.stats.stride[4]] = 0;
      stats[0] = kRedone;
    }
    if (p.lse) *query.find<float>(p.lse, query.index) = softmax.lse();
  }
}

}  // namespace sidelong::pair
