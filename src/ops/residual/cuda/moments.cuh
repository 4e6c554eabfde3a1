// The mean and the deviation of a row, with no cancellation when the mean is large.
#pragma once

#include "ops/residual/cuda/access.cuh"

namespace sidelong::residual {

struct Moments {
  float count = 0;
  float mean = 0;
  float squares = 0;  // about the mean

  SIDELONG_DEVICE Moments across(int lanes) const {
    // Relative to one lane's mean, so that a large mean is not rounded at every step.
    const float base = __shfl_sync(cuda::kFullWarp, mean, 0, min(lanes, cuda::kWarpSize));
    const float all = cuda::sum_across(count, lanes);
    const float excess = cuda::sum_across(count * (mean - base), lanes) * cuda::fast_reciprocal(fmaxf(all, 1));
    const float distance = mean - base - excess;
    return {all, base + excess, cuda::sum_across(squares + count * distance * distance, lanes)};
  }
};

struct Standardizer {
  float mean;
  float inverse_deviation;
  SIDELONG_DEVICE float operator()(float x) const { return (x - mean) * inverse_deviation; }
};

// A thread's sums over its octets, taken about the mean of the first.
class ThreadMoments {
 public:
  SIDELONG_DEVICE void add(const Problem& p, const Values& x, int count, bool first) {
    if (first && !p.rms) {
#pragma unroll
      for (int i = 0; i < kOctet; ++i) center_ += i < count ? x[i] : 0;
      center_ *= cuda::fast_reciprocal(static_cast<float>(count));
    }
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      if (i >= count) continue;
      sum_ += x[i] - center_;
      squares_ = fmaf(x[i] - center_, x[i] - center_, squares_);
    }
    seen_ += count;
  }

  // Totals the team's sums and writes the stats of a row that exists. Every thread of the block must call it.
  SIDELONG_DEVICE Standardizer finish(const Problem& p, std::int64_t index, bool exists) const {
    const float excess = p.rms ? 0 : sum_ * cuda::fast_reciprocal(static_cast<float>(max(seen_, 1)));
    const Moments row =
        cuda::TeamReducer<Moments>(false)({static_cast<float>(seen_), center_ + excess, squares_ - sum_ * excess});
    const Standardizer result{row.mean,
                              rsqrtf(fabsf(row.squares) * cuda::fast_reciprocal(fmaxf(row.count, 1)) + p.eps)};
    if (p.stats && exists && Team::rank() == 0) {
      float* stats = p.stats.row<float>(index);
      stats[0] = result.mean;
      stats[p.stats.column_stride] = result.inverse_deviation;
    }
    return result;
  }

 private:
  float center_ = 0;
  float sum_ = 0;
  float squares_ = 0;
  int seen_ = 0;
};

}  // namespace sidelong::residual
