// The residual's backward pass. A thread owns one octet of columns and walks down the rows, so that its sums over
// rows stay in registers. Each team leaves its sums in the workspace, and a last kernel adds them in order.
//
// Undoing a norm takes two means over the row. A team that spans the row reduces them on the way. For rows wider
// than a team can be, a kernel before this one finds them.
#include "ops/residual/cuda/backward.cuh"

namespace sidelong::residual {
namespace {

// A thread holds the next row in registers, which is too little to cover the latency of memory while a norm's
// barrier keeps its block in step. So a few threads ask L2 for the row this many steps ahead.
constexpr int kPrefetchSteps = 2;

// What one step reads, as it lies in memory. Past `count` it is zero.
template <bool HasNorm, Access How>
struct Loaded {
  using Row = AnyRow<How>;

  AnyOctet grad_total = {};
  AnyOctet grad_normed = {};
  AnyOctet total = {};
  float mean = 0;
  float inverse = 0;

  SIDELONG_DEVICE Loaded(const Backward& p, std::int64_t row, int column) {
    const int count = p.hidden - column;
    if (row >= p.rows || count <= 0) return;
    if (p.grad_total) Row::of(p.grad_total, row).load(grad_total, column, count);
    if constexpr (HasNorm) {
      Row::of(p.total, row).load(total, column, count);
      Row::of(p.grad_normed, row).load(grad_normed, column, count);
      const float* stats = static_cast<const float*>(p.stats.data) + cuda::row_offset<How>(p.stats, row);
      mean = stats[0];
      inverse = stats[p.stats.column_stride];
    }
  }
};

// An octet on its way back through the norm.
struct NormOctet {
  Values standard;
  Values grad;

  template <Access How>
  SIDELONG_DEVICE NormOctet(const Backward& p, const Loaded<true, How>& loaded) {
    loaded.total.for_each(p.total.type, [&](int i, float x) { standard[i] = (x - loaded.mean) * loaded.inverse; });
    loaded.grad_normed.get(p.grad_normed.type, grad);
  }

  SIDELONG_DEVICE void apply_weight(const Values& weight, Sums& sums) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      grad[i] *= weight[i];
      sums.plain += grad[i];
      sums.along = fmaf(grad[i], standard[i], sums.along);
    }
  }
};

template <Access How>
SIDELONG_DEVICE void load_weight(const Backward& p, int column, Values& weight) {
  AnyOctet octet;
  AnyRow<How>::of_vector(p.weight).load(octet, column, p.hidden - column);
  octet.get(p.weight.type, weight);
}

// A block takes a row.
__global__ void row_sums_kernel(const __grid_constant__ Backward p, Sums* row_sums) {
  Sums sums;
  for (int column = Team::rank() * kOctet; column < p.hidden; column += Team::size() * kOctet) {
    Values weight;
    load_weight<Access::kAny>(p, column, weight);
    NormOctet(p, Loaded<true, Access::kAny>(p, blockIdx.x, column)).apply_weight(weight, sums);
  }
  sums = cuda::TeamReducer<Sums>(false)(sums);
  if (Team::rank() == 0) row_sums[blockIdx.x] = sums;
}

// The block's columns of a row, 64 bytes or more to a thread.
template <class Row>
SIDELONG_DEVICE void prefetch_row(const Backward& p, std::int64_t row) {
  constexpr unsigned kOctetsEach = 4;
  const int column = static_cast<int>(blockIdx.y * blockDim.x + threadIdx.x * kOctetsEach) * kOctet;
  if (threadIdx.x * kOctetsEach >= blockDim.x || row >= p.rows || column >= p.hidden) return;
  Row::of(p.total, row).prefetch(column);
  Row::of(p.grad_normed, row).prefetch(column);
  if (p.grad_total) Row::of(p.grad_total, row).prefetch(column);
}

template <bool HasNorm, Access How>
__global__ __launch_bounds__(cuda::kMaxTeamThreads, HasNorm || How == Access::kAny ? 1 : 2) void backward_kernel(
    const __grid_constant__ Backward p, const Sums* row_sums, float* partials) {
  using Row = AnyRow<How>;
  cuda::TeamReducer<Sums> reduce(HasNorm && row_sums == nullptr && gridDim.y > 1);
  const int column = Team::rank() * kOctet;
  const float per_column = 1 / static_cast<float>(p.hidden);
  Values weight;
  if (HasNorm) load_weight<How>(p, column < p.hidden ? column : 0, weight);
  Values sums[kColumnSums] = {};

  Loaded<HasNorm, How> next(p, Team::index(), column);
  // All teams of a block take the same number of steps, as they share its barrier.
  for (std::int64_t row = Team::index(); row - threadIdx.y < p.rows; row += Team::count()) {
    const Loaded<HasNorm, How> loaded = next;
    next = Loaded<HasNorm, How>(p, row + Team::count(), column);
    const int count = row < p.rows ? p.hidden - column : 0;
    if (HasNorm && How == Access::kAligned) prefetch_row<Row>(p, row + kPrefetchSteps * Team::count());

    Values grad = {};
    if constexpr (HasNorm) {
      NormOctet octet(p, loaded);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        sums[kOfWeight][i] = fmaf(octet.grad[i], octet.standard[i], sums[kOfWeight][i]);
        sums[kOfBias][i] += octet.grad[i];
      }
      Sums over_row;
      octet.apply_weight(weight, over_row);
      over_row = row_sums != nullptr ? row_sums[min(row, p.rows - 1)] : reduce(over_row);
      const float mean = p.rms ? 0 : over_row.plain * per_column;
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        grad[i] = (octet.grad[i] - mean - octet.standard[i] * (over_row.along * per_column)) * loaded.inverse;
      }
    }
    if (count <= 0) continue;
    if (p.grad_total) loaded.grad_total.for_each(p.grad_total.type, [&](int i, float x) { grad[i] += x; });
#pragma unroll
    for (int i = 0; i < kOctet; ++i) sums[kOfTotal][i] += grad[i];
#pragma unroll
    for (int t = 0; t < kMaxTerms; ++t) {
      if (t >= p.full.count) break;
      Values scaled;
#pragma unroll
      for (int i = 0; i < kOctet; ++i) scaled[i] = grad[i] * p.full.list[t].scale;
      Row::of(p.full.list[t].tensor, row).store(scaled, column, count);
    }
  }

#pragma unroll
  for (int which = 0; which < (HasNorm ? kColumnSums : 1); ++which) {
    if (column >= p.hidden || !p.wants(which)) continue;
    const std::int64_t start = (which * Team::count() + Team::index()) * round_up(p.hidden, kOctet);
    cuda::TypedRow<float, Access::kAligned>{partials + start, 1}.store(sums[which], column);
  }
}

template <Access How>
auto instance_for(const Backward& p) {
  return p.weight ? backward_kernel<true, How> : backward_kernel<false, How>;
}

// BackwardPlan::partials, and how many there are of each sum.
struct Partials {
  const float* data;
  std::int64_t count;
};

// A block takes some columns of one sum, four to a lane, and its warps share the partial sums.
__global__ __launch_bounds__(kFinishWarps* cuda::kWarpSize, 2) void finish_kernel(const __grid_constant__ Backward p,
                                                                                  const Partials partials) {
  __shared__ __align__(16) float by_warp[kFinishWarps][kFinishColumns];
  const int which = static_cast<int>(blockIdx.y);
  cuda::wait_for_previous_kernel();
  if (!p.wants(which)) return;
  const int first = static_cast<int>(blockIdx.x) * kFinishColumns;
  const int width = round_up(p.hidden, kOctet);
  float4 own{};
  if (const int column = first + 4 * static_cast<int>(threadIdx.x); column < width) {
#pragma unroll 4
    for (std::int64_t i = threadIdx.y; i < partials.count; i += kFinishWarps) {
      const float4 part =
          *reinterpret_cast<const float4*>(partials.data + (which * partials.count + i) * width + column);
      own = {own.x + part.x, own.y + part.y, own.z + part.z, own.w + part.w};
    }
  }
  reinterpret_cast<float4*>(by_warp[threadIdx.y])[threadIdx.x] = own;
  __syncthreads();

  const int index = static_cast<int>(threadIdx.y * cuda::kWarpSize + threadIdx.x);
  if (index >= kFinishColumns || first + index >= p.hidden) return;
  float sum = 0;
  for (const auto& warp : by_warp) sum += warp[index];
  const auto write = [&](const Rows& to, float scale) {
    cuda::store(to, (first + index) * to.column_stride, sum * scale);
  };
  if (which != kOfTotal) write(which == kOfWeight ? p.grad_weight : p.grad_bias, 1);
  for (int t = 0; which == kOfTotal && t < p.biases.count; ++t) write(p.biases.list[t].tensor, p.biases.list[t].scale);
}

// Returns how many partial sums it leaves.
std::int64_t launch_by_columns(const BackwardPlan& plan, const cuda::Queue& queue) {
  const Backward& p = plan.problem;
  if (p.rows == 0) return 0;
  const auto instance = plan.form == Form::kAligned ? instance_for<Access::kAligned>(p) : instance_for<Access::kAny>(p);
  cuda::Grid grid = plan.grid;
  grid.blocks = std::min(grid.blocks, cuda::resident_blocks(reinterpret_cast<const void*>(instance), grid, queue));
  auto* row_sums = static_cast<Sums*>(plan.row_sums);
  if (row_sums != nullptr) cuda::launch(row_sums_kernel, {p.rows, cuda::kMaxTeamThreads}, queue, p, row_sums);
  cuda::launch(instance, grid, queue, p, row_sums, plan.partials);
  return grid.blocks * grid.threads_y;
}

}  // namespace

void gpu_backward(const BackwardPlan& plan, const cuda::Queue& queue) {
  Partials partials{plan.partials, plan.grid.blocks};
  if (plan.form == Form::kNarrow) {
    launch_narrow_backward(plan, queue);
  } else {
    partials.count = launch_by_columns(plan, queue);
  }
  if (plan.problem.wants_sums()) cuda::launch(finish_kernel, plan.finish_grid, queue, plan.problem, partials);
}

}  // namespace sidelong::residual
