// The norm's backward pass in the usual case: one 16-bit type throughout, and a row that fits one block.
//
// A multiprocessor runs one block, whose teams walk down the rows. A thread holds its octets of a row in registers,
// and asks L2 for the next row half a step before it is needed: any sooner, and L2 drops some of it again. Its
// sums over rows are in shared memory, as [sums wanted][kTeamOctets][2 halves][threads] float4.
#include "ops/residual/cuda/backward.cuh"

namespace sidelong::residual {
namespace {

constexpr int kThreads = cuda::kMaxTeamThreads;
constexpr int kSumVectors = kTeamOctets * 2 * kThreads;

class ColumnSums {
 public:
  SIDELONG_DEVICE explicit ColumnSums(const Backward& p) : p_(p) {
    for (int which = 0; which < kColumnSums; ++which) {
      for (int i = 0; p.wants(which) && i < 2 * kTeamOctets; ++i) of(which, threadIdx.y)[i * kThreads] = {};
    }
  }

  template <class Value>
  SIDELONG_DEVICE void add(Column which, int octet, Value value) const {
    if (!p_.wants(which)) return;
#pragma unroll
    for (int i = 0; i < kOctet; i += 4) {
      float4& sum = of(which, threadIdx.y)[(2 * octet + i / 4) * kThreads];
      sum = {sum.x + value(i), sum.y + value(i + 1), sum.z + value(i + 2), sum.w + value(i + 3)};
    }
  }

  // Adds up the block's teams, in order.
  SIDELONG_DEVICE void write(float* partials) const {
    __syncthreads();
    for (int which = 0; which < kColumnSums; ++which) {
      if (!p_.wants(which)) continue;
      const float4* first = of(which, 0) - threadIdx.x;
      auto* to = reinterpret_cast<float4*>(partials + (which * gridDim.x + blockIdx.x) * p_.hidden);
      for (unsigned vector = threadIdx.y * blockDim.x + threadIdx.x; vector < p_.hidden / 4;
           vector += blockDim.x * blockDim.y) {
        const unsigned octet = vector / 2 / blockDim.x;
        const float4* from = first + (2 * octet + vector % 2) * kThreads + (vector / 2 - octet * blockDim.x);
        float4 total{};
        for (unsigned team = 0; team < blockDim.y; ++team, from += blockDim.x) {
          total = {total.x + from->x, total.y + from->y, total.z + from->z, total.w + from->w};
        }
        to[vector] = total;
      }
    }
  }

 private:
  SIDELONG_DEVICE float4* of(int which, unsigned team) const {
    extern __shared__ float4 sums[];
    const int before =
        (which > kOfTotal && p_.wants(kOfTotal) ? 1 : 0) + (which > kOfWeight && p_.wants(kOfWeight) ? 1 : 0);
    return sums + before * kSumVectors + team * blockDim.x + threadIdx.x;
  }

  const Backward& p_;
};

template <class T>
class Walker {
 public:
  using Row = cuda::TypedRow<T, Access::kAligned>;

  SIDELONG_DEVICE explicit Walker(const Backward& p) : p_(p), sums_(p) {
    for_each_team_octet(p.hidden, [&](int s, int column) {
      AnyRow<Access::kAligned>::of_vector(p.weight).load(weight_[s], column, kOctet);
    });
  }

  SIDELONG_DEVICE void prefetch(const Rows& tensor, std::int64_t row) const {
    const int column = static_cast<int>(threadIdx.x) * kTeamOctets * kOctet;
    if (!tensor || row >= p_.rows || column >= p_.hidden) return;
    cuda::prefetch(&Row::of(tensor, row)[column]);
    if (column == 0) cuda::prefetch(stats_of(row));
  }

  SIDELONG_DEVICE void load_grad_total(std::int64_t row) {
    if (!p_.grad_total || row >= p_.rows) return;
    const Row grad_total = Row::of(p_.grad_total, row);
    for_each_team_octet(p_.hidden, [&](int s, int column) { grad_total.load(grad_total_[s], column); });
  }

  SIDELONG_DEVICE Sums begin_row(std::int64_t row) {
    if (row >= p_.rows) return {};
    const Row total = Row::of(p_.total, row);
    const Row grad_normed = Row::of(p_.grad_normed, row);
    mean_ = stats_of(row)[0];
    inverse_ = stats_of(row)[p_.stats.column_stride];
    for_each_team_octet(p_.hidden, [&](int s, int column) {
      total.load(total_[s], column);
      grad_normed.load(grad_normed_[s], column);
    });
    Sums over_row;
    for_each_team_octet(p_.hidden, [&](int s, int /*column*/) {
      sums_.add(kOfWeight, s, [&](int i) { return grad_normed_[s][i] * standard(s, i); });
      sums_.add(kOfBias, s, [&](int i) { return grad_normed_[s][i]; });
      Values weighted;
      apply_weight(s, weighted);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        over_row.plain += weighted[i];
        over_row.along = fmaf(weighted[i], standard(s, i), over_row.along);
      }
      total_[s].forget_conversions();
      grad_normed_[s].forget_conversions();
    });
    return over_row;
  }

  SIDELONG_DEVICE void end_row(std::int64_t row, Sums over_row) {
    if (row >= p_.rows) return;
    const float per_column = cuda::fast_reciprocal(static_cast<float>(p_.hidden));
    const float mean = p_.rms ? 0 : over_row.plain * per_column;
    const float mean_along = over_row.along * per_column;
    for_each_team_octet(p_.hidden, [&](int s, int column) {
      Values grad;
      apply_weight(s, grad);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) grad[i] = (grad[i] - mean - standard(s, i) * mean_along) * inverse_;
#pragma unroll
      for (int i = 0; i < kOctet; ++i) grad[i] += grad_total_[s][i];
      sums_.add(kOfTotal, s, [&](int i) { return grad[i]; });
#pragma unroll 1
      for (int t = 0; t < p_.full.count; ++t) {
        Values scaled;
#pragma unroll
        for (int i = 0; i < kOctet; ++i) scaled[i] = grad[i] * p_.full.list[t].scale;
        Row::of(p_.full.list[t].tensor, row).store(scaled, column);
      }
    });
  }

  SIDELONG_DEVICE const ColumnSums& sums() const { return sums_; }

 private:
  SIDELONG_DEVICE const float* stats_of(std::int64_t row) const {
    return static_cast<const float*>(p_.stats.data) + row * p_.stats.outer_stride;
  }
  SIDELONG_DEVICE float standard(int s, int i) const { return (total_[s][i] - mean_) * inverse_; }
  SIDELONG_DEVICE void apply_weight(int s, Values& weighted) const {
    weight_[s].for_each(p_.weight.type, [&](int i, float weight) { weighted[i] = grad_normed_[s][i] * weight; });
  }

  const Backward& p_;
  ColumnSums sums_;
  AnyOctet weight_[kTeamOctets];
  cuda::Octet<T> total_[kTeamOctets];
  cuda::Octet<T> grad_normed_[kTeamOctets];
  cuda::Octet<T> grad_total_[kTeamOctets] = {};
  float mean_ = 0;
  float inverse_ = 0;
};

template <class T>
__global__ __launch_bounds__(kThreads, 1) void narrow_backward_kernel(const __grid_constant__ Backward p,
                                                                      float* partials) {
  cuda::TeamReducer<Sums> reduce(false);
  cuda::wait_for_previous_kernel();
  Walker<T> walker(p);
  // All teams of a block take the same number of steps, as they share its barrier.
  for (std::int64_t row = Team::index(); row - threadIdx.y < p.rows; row += Team::count()) {
    const std::int64_t next = row + Team::count();
    walker.prefetch(p.grad_total, row);
    const Sums own = walker.begin_row(row);
    walker.load_grad_total(row);
    const Sums all = reduce(own);
    walker.prefetch(p.total, next);
    walker.prefetch(p.grad_normed, next);
    walker.end_row(row, all);
  }
  cuda::launch_dependents();
  walker.sums().write(partials);
}

}  // namespace

void launch_narrow_backward(const BackwardPlan& plan, const cuda::Queue& queue) {
  const bool half = plan.problem.total.type == DataType::kFloat16;
  cuda::launch(half ? narrow_backward_kernel<cuda::Half> : narrow_backward_kernel<cuda::BFloat16>, plan.grid, queue,
               plan.problem, plan.partials);
}

}  // namespace sidelong::residual
